"""The collector for a trainer that is not async. Its agents run on the client's thread while the trainer steps."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

from router.client import Client
from router.client.portal import Blocking, blocking
from router.collector.asynchronous import AsyncCollector
from router.collector.prompts import Prompt
from router.collector.rollouts import Agent


class Collector(Blocking[AsyncCollector]):
    """Takes what `AsyncCollector` takes."""

    def __init__(self, client: Client, prompts: Iterable[Prompt], agent: Agent | str, **options: Any) -> None:
        super().__init__(AsyncCollector(client.inner, prompts, agent, **options), client.portal)
        self.plan = self.inner.plan
        self.progress = self.inner.progress

    def __enter__(self) -> Self:
        self.portal.run(self.inner.__aenter__())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.portal.run(self.inner.__aexit__(kind, error, traceback))

    wait = blocking(AsyncCollector.wait)
    batch = blocking(AsyncCollector.batch)
    start_eval = blocking(AsyncCollector.start_eval)
    wait_eval = blocking(AsyncCollector.wait_eval)
