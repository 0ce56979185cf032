"""The client for code that is not async. It holds no logic: each method waits for that of `AsyncClient`."""

import atexit
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

from router.client.answers import Ending, Update
from router.client.asynchronous import PATIENCE, AsyncClient
from router.client.portal import Blocking, Portal, blocking
from router.client.sampling import SamplingParams
from router.client.session import AsyncSession, Group


class Session(Blocking[AsyncSession]):
    def __init__(self, inner: AsyncSession, portal: Portal) -> None:
        super().__init__(inner, portal)
        self.id = inner.id
        self.base_url = inner.base_url
        self.sampling = inner.sampling
        self.limits = inner.limits

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.portal.run(self.inner.__aexit__(kind, error, traceback))

    @property
    def ending(self) -> Ending | None:
        return self.inner.ending

    chat = blocking(AsyncSession.chat)
    finish = blocking(AsyncSession.finish)
    fail = blocking(AsyncSession.fail)
    samples = blocking(AsyncSession.samples)
    inspect = blocking(AsyncSession.inspect)
    delete = blocking(AsyncSession.delete)


class Client(Blocking[AsyncClient]):
    """Any number of threads may share one."""

    def __init__(self, url: str | None = None, *, admin_key: str | None = None, patience: float = PATIENCE) -> None:
        super().__init__(AsyncClient(url, admin_key=admin_key, patience=patience), Portal())
        self.url = self.inner.url
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        if not self.portal.closed:
            self.portal.run(self.inner.close())
            self.portal.close()

    def create_session(self, *, sampling: SamplingParams | None = None, **settings: Any) -> Session:
        return Session(self.portal.run(self.inner.create_session(sampling=sampling, **settings)), self.portal)

    session = create_session

    def create_group(self, size: int, *, sampling: SamplingParams | None = None, **settings: Any) -> Group[Session]:
        group = self.portal.run(self.inner.create_group(size, sampling=sampling, **settings))
        return Group(group.id, [Session(session, self.portal) for session in group.sessions])

    def paused(self, version: int, *, allow_partial: bool = False) -> AbstractContextManager[Update]:
        return self.portal.within(self.inner.paused(version, allow_partial=allow_partial))

    fail_session = blocking(AsyncClient.fail_session)
    group = blocking(AsyncClient.group)
    queue = blocking(AsyncClient.queue)
    reset_queue = blocking(AsyncClient.reset_queue)
    batch = blocking(AsyncClient.batch)
    cut = blocking(AsyncClient.cut)
    read = blocking(AsyncClient.read)
    acknowledge = blocking(AsyncClient.acknowledge)
    latest_batches = blocking(AsyncClient.latest_batches)
    open_eval = blocking(AsyncClient.open_eval)
    eval = blocking(AsyncClient.eval)
    close_eval = blocking(AsyncClient.close_eval)
    delete_eval = blocking(AsyncClient.delete_eval)
    engines = blocking(AsyncClient.engines)
    add_engine = blocking(AsyncClient.add_engine)
    remove_engine = blocking(AsyncClient.remove_engine)
    weights = blocking(AsyncClient.weights)
    push_weights = blocking(AsyncClient.push_weights)
    pause = blocking(AsyncClient.pause)
    resume = blocking(AsyncClient.resume)
