"""The collector: it runs an agent on prompts, at the pace at which a trainer takes batches."""

from router.collector.asynchronous import AsyncCollector
from router.collector.prompts import read_prompts
from router.collector.rollouts import Agent
from router.collector.synchronous import Collector
from router.collector.task_app import TaskApp

__all__ = ["Agent", "AsyncCollector", "Collector", "TaskApp", "read_prompts"]
