"""Async code, called from code that is not. It runs on a thread of its own, so it goes on between the calls."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from router.client.errors import RouterError

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")


class Portal:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="rollout-router", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def run(self, call: Coroutine[Any, Any, T]) -> T:
        if obstacle := self._obstacle():
            call.close()
            raise RouterError(obstacle)
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            # After Ctrl-C, the call must not go on unseen.
            future.cancel()

    @contextmanager
    def within(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        value = self.run(manager.__aenter__())
        try:
            yield value
        except BaseException as error:
            self.run(manager.__aexit__(type(error), error, error.__traceback__))
            raise
        self.run(manager.__aexit__(None, None, None))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        # The runner cancels what is left when the loop stops, so no other thread waits for ever.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()

    def _obstacle(self) -> str | None:
        if os.getpid() != self._process:
            return "This client was made before a fork. Make one in each process."
        if threading.current_thread() is self._thread:
            return "An agent cannot wait on the blocking client that runs it. Use its session, or an AsyncClient."
        return "This client is closed." if self.closed else None


class Blocking(Generic[Inner]):
    """The blocking face of an async object."""

    def __init__(self, inner: Inner, portal: Portal) -> None:
        self.inner = inner
        self.portal = portal


def blocking(
    method: Callable[Concatenate[Inner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[Inner], P], T]:
    def call(self: Blocking[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.portal.run(method(self.inner, *args, **kwargs))

    wraps(method)(call)
    return call
