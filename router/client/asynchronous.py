"""The trainer's routes as methods. Settings are the HTTP API's fields, checked here by the router's own models."""

import logging
import math
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Self

from router.client import answers
from router.client.answers import BatchReport, BatchSummary, Ending, Engine, EvalReport, Update, Waiting, Weights
from router.client.batch import Batch
from router.client.errors import Conflict, Invalid, PartialUpdate, Shortfall
from router.client.link import ANSWER_SECONDS, Link, checked, path_to
from router.client.sampling import SamplingParams, sort_sampling
from router.client.session import AsyncSession, Group, end_session
from router.options import RemoteOptions
from sessions.session import Settings
from sessions.training.orders import BatchOrder, EvalOrder, Filter, GroupOrder

logger = logging.getLogger(__name__)

PATIENCE = 120.0
_POLL_SECONDS = 30.0
_STILL_PAUSED = "The engines stay paused. Pause again and send whole weights, or call push_weights."


class AsyncClient:
    """`url` and `admin_key` default as on the command line. A call waits `patience` seconds for an absent router."""

    def __init__(self, url: str | None = None, *, admin_key: str | None = None, patience: float = PATIENCE) -> None:
        given = {"url": url, "admin_key": admin_key}
        options = checked(RemoteOptions, **{name: value for name, value in given.items() if value is not None})
        self.url = options.url
        self._link = Link(options.url, options.admin_key, patience)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._link.close()

    async def create_session(self, *, sampling: SamplingParams | None = None, **settings: Any) -> AsyncSession:
        registered, limits = sort_sampling(sampling)
        answer = await self._link.call("POST", "/sessions", checked(Settings, **registered | settings))
        created = answer.read(answers.CreatedSession)
        return AsyncSession(self._link, created, created.sampling, limits)

    @asynccontextmanager
    async def session(self, *, sampling: SamplingParams | None = None, **settings: Any) -> AsyncIterator[AsyncSession]:
        """A new session, which fails if the block raises or gives it no reward."""
        async with await self.create_session(sampling=sampling, **settings) as session:
            yield session

    async def fail_session(self, session_id: str, error: str) -> Ending:
        """End a session whose harness is gone."""
        return await end_session(self._link, session_id, error=error)

    async def create_group(
        self, size: int, *, sampling: SamplingParams | None = None, **settings: Any
    ) -> Group[AsyncSession]:
        registered, limits = sort_sampling(sampling)
        answer = await self._link.call("POST", "/groups", checked(GroupOrder, size=size, **registered | settings))
        created = answer.read(answers.CreatedGroup)
        sessions = [AsyncSession(self._link, member, created.sampling, dict(limits)) for member in created.sessions]
        return Group(created.group_id, sessions)

    async def group(self, group_id: str) -> answers.GroupStatus:
        return (await self._link.call("GET", path_to("groups", group_id))).read(answers.GroupStatus)

    async def queue(self, /, name: str = "default", **filters: Any) -> answers.QueueStatus:
        query = checked(Filter, **filters).model_dump(exclude_unset=True, exclude_none=True)
        return (await self._link.call("GET", path_to("queues", name), query=query)).read(answers.QueueStatus)

    async def reset_queue(self, name: str = "default") -> None:
        """Drop its groups and batches. It is not repeated after a lost answer, which could drop newer groups."""
        await self._link.call("DELETE", path_to("queues", name), repeatable=False)

    async def batch(
        self,
        /,
        name: str,
        groups: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        timeout: float | None = None,
        **rules: Any,
    ) -> Batch:
        """Wait for the batch of this name, and read one rank's share. It is the same until it is acknowledged."""
        _check_rank(rank, world_size)
        return await self.read(await self.cut(name, groups, timeout=timeout, **rules), rank=rank, world_size=world_size)

    async def cut(self, /, name: str, groups: int, *, timeout: float | None = None, **rules: Any) -> BatchReport:
        """Wait for a batch without reading its samples. Raises `Shortfall` after `timeout` seconds."""
        left = _countdown(timeout)
        while True:
            order = checked(BatchOrder, groups=groups, timeout=min(left(), _POLL_SECONDS), **rules)
            answer = await self._link.call(
                "PUT", path_to("batches", name), order, seconds=order.timeout + ANSWER_SECONDS
            )
            if answer.status != 202:
                return answer.read(BatchReport)
            waiting = answer.read(Waiting)
            if not left():
                raise Shortfall(waiting)
            logger.log(logging.INFO if waiting.open else logging.WARNING, "Waiting for batch %r: %s.", name, waiting)

    async def read(self, report: BatchReport, *, rank: int = 0, world_size: int = 1) -> Batch:
        share = {"rank": rank, "world_size": world_size}
        answer = await self._link.call("GET", path_to("batches", report.name) + "/samples", query=share)
        return Batch.decode(answer.body, report)

    async def acknowledge(self, name: str) -> None:
        """Free a batch's tokens, once every rank has read it and the step need not be made again."""
        await self._link.call("DELETE", path_to("batches", name))

    async def latest_batches(self, queue: str = "default", limit: int = 100) -> list[BatchSummary]:
        """Newest first."""
        query = {"queue": queue, "order": "newest", "limit": limit}
        return (await self._link.call("GET", "/batches", query=query)).read(answers.BatchPage).batches

    async def open_eval(self, name: str, *, step: int, groups: int, max_reward: float = 1) -> EvalReport:
        order = checked(EvalOrder, step=step, groups=groups, max_reward=max_reward)
        return (await self._link.call("PUT", path_to("evals", name), order)).read(EvalReport)

    async def eval(self, name: str, *, timeout: float | None = 0) -> EvalReport:
        """What has arrived once it is complete, or after `timeout` seconds. None waits for as long as it takes."""
        left = _countdown(timeout)
        while True:
            wait = min(left(), _POLL_SECONDS)
            path, query = path_to("evals", name), {"timeout": wait}
            report = (await self._link.call("GET", path, query=query, seconds=wait + ANSWER_SECONDS)).read(EvalReport)
            if report.complete or not left():
                return report

    async def close_eval(self, name: str) -> EvalReport:
        return (await self._link.call("POST", path_to("evals", name) + "/close")).read(EvalReport)

    async def delete_eval(self, name: str) -> None:
        await self._link.call("DELETE", path_to("evals", name))

    async def engines(self) -> list[Engine]:
        return (await self._link.call("GET", "/engines")).read(answers.Engines).engines

    async def add_engine(self, url: str) -> Engine:
        return (await self._link.call("POST", "/engines", {"url": url}, seconds=None)).read(Engine)

    async def remove_engine(self, engine_id: str) -> None:
        """Returns once its turns have ended."""
        await self._link.call("DELETE", path_to("engines", engine_id), seconds=None)

    async def weights(self) -> Weights:
        return (await self._link.call("GET", "/weights")).read(Weights)

    async def push_weights(
        self, model_path: str | os.PathLike[str], version: int, *, allow_partial: bool = False
    ) -> Update:
        """Have every engine load a checkpoint, from the path as the engines see it."""
        body = {"model_path": os.fspath(model_path), "version": version}
        return await self._update("PUT", "/weights", body, allow_partial)

    async def pause(self, *, allow_partial: bool = False) -> Update:
        return await self._update("POST", "/weights/pause", None, allow_partial)

    async def resume(self, version: int, *, allow_partial: bool = False) -> Update:
        return await self._update("POST", "/weights/resume", {"version": version}, allow_partial)

    @asynccontextmanager
    async def paused(self, version: int, *, allow_partial: bool = False) -> AsyncIterator[Update]:
        """Pause for a transfer of the weights of `version`. Only a block that ends without an exception resumes."""
        if version < (current := (await self.weights()).version):
            message = f"Version {version} is lower than the current version, {current}."
            raise Conflict(message, 409, "version_outdated", "version")
        update = await self.pause(allow_partial=True) if allow_partial else await self._pause_all()
        try:
            yield update
        except BaseException as error:
            error.add_note(_STILL_PAUSED)
            raise
        await self.resume(version, allow_partial=allow_partial)

    async def _pause_all(self) -> Update:
        try:
            return await self.pause()
        except PartialUpdate as error:
            error.add_note(_STILL_PAUSED)
            raise

    async def _update(self, method: str, path: str, body: object, allow_partial: bool) -> Update:
        update = (await self._link.call(method, path, body, seconds=None)).read(Update)
        if update.failed:
            if not (allow_partial and update.engines):
                raise PartialUpdate(update)
            logger.warning("%s", PartialUpdate(update))
        return update


def _check_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise Invalid(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.", param="rank")


def _countdown(seconds: float | None) -> Callable[[], float]:
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    return lambda: max(deadline - time.monotonic(), 0.0)
