"""Starting and stopping a router process. It stops taking connections first, and closes the store last."""

import asyncio
import gc
import resource
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from importlib.util import find_spec

import uvicorn

from router import metrics
from router.attempts import note_outage
from router.cache import SessionCache
from router.fleet import Fleet
from router.housekeeping import keep_house
from router.http.app import create_app
from router.listener import BACKLOG
from router.model import Model
from router.options import ServeOptions
from router.problems import STOPPING
from router.service import Service
from sessions.errors import Unavailable, Unusable
from sessions.store.backend import Backend
from sessions.store.service import open_store
from sessions.store.sqlite import SQLite

# Longer than any client's or proxy's own limit, so that a request never meets a connection that is being closed.
_KEEP_ALIVE_SECONDS = 3600
_SWITCH_SECONDS = 0.0001
_SECONDS_TO_TELL_STORE = 1
_SECONDS_BEFORE_DRAIN = 2
_SECONDS_AFTER_DRAIN = 5
"""For the errors of the turns that were cut off to be stored and sent."""


class Server(uvicorn.Server):
    """Leaves signals to its caller: uvicorn's own handling ends the process before the store is closed."""

    capture_signals = nullcontext  # type: ignore[assignment]

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            # A path holds a session's ID, which is a secret.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=service.options.drain_timeout + _SECONDS_AFTER_DRAIN,
        )
        super().__init__(config)
        self._service = service
        self._interrupted = False

    def handle_exit(self, sig: int, frame: object) -> None:
        """Only a second SIGINT cuts the drain short. A Ctrl+C gives a worker one of each signal, in either order."""
        self.should_exit = True
        if sig == signal.SIGINT:
            self.force_exit, self._interrupted = self._interrupted, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.bell.close()
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._service.database.drain(), _SECONDS_TO_TELL_STORE)
        await self._retire_connections(sockets or [])
        cutting = asyncio.create_task(self._cut_off_late_turns())
        await super().shutdown(sockets)
        cutting.cancel()

    async def _retire_connections(self, sockets: list[socket.socket]) -> None:
        """Closing an idle connection would lose a call that is on its way, without trace. So each may carry one."""
        for server in self.servers:
            server.close()
        for listener in sockets:
            listener.close()
        self.server_state.lame_duck = True
        for connection in self.server_state.connections:
            connection.retire(within=0)
        deadline = time.monotonic() + _SECONDS_BEFORE_DRAIN
        while self.server_state.connections and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _cut_off_late_turns(self) -> None:
        await asyncio.sleep(self._service.options.drain_timeout)
        await _cut_off(self._service)


@asynccontextmanager
async def open_service(options: ServeOptions, model: Model, *, first: bool = True) -> AsyncIterator[Service]:
    captures = {"--routed-experts": options.routed_experts, "--indexer-topk": options.indexer_topk}
    async with AsyncExitStack() as stack:
        database = await open_store(
            _backend(options),
            tokenizer=model.vocabulary.fingerprint,
            captures=" ".join(flag for flag, on in captures.items() if on),
        )
        stack.push_async_callback(database.close)
        database.on_transaction = metrics.time_store
        fleet = Fleet(options, model, database)
        stack.push_async_callback(fleet.close)
        await fleet.start(first=first)
        try:
            await database.join()
        except Unavailable as error:
            raise Unusable(str(error)) from error
        service = Service(options, model, database, fleet.pool, fleet, SessionCache(database, options.cache_mb * 2**20))
        stack.push_async_callback(_stop, service, asyncio.create_task(keep_house(service)))
        yield service


def _backend(options: ServeOptions) -> Backend:
    if options.database is None:
        return SQLite(options.data_dir)
    if not find_spec("psycopg"):
        raise Unusable("--database needs the extra `postgres`. Install it.")
    from sessions.store.postgres import PostgreSQL

    return PostgreSQL(options.database, options.data_dir)


async def _cut_off(service: Service) -> list[asyncio.Task[None]]:
    """End the calls in flight, and give their tasks. As with any 5xx, the store is told before the agent is."""
    late = [(id, call, call.task) for id, calls in service.running.items() for call in calls if call.task]
    for _, _, task in late:
        task.cancel()
    await asyncio.gather(*(note_outage(service, id) for id, call, _ in late if call.heard))
    for _, call, _ in late:
        call.settle(STOPPING)
    return [task for _, _, task in late]


async def _stop(service: Service, housekeeping: asyncio.Task[None]) -> None:
    await service.fleet.finish_updates()
    cancelled = await _cut_off(service)
    housekeeping.cancel()
    await asyncio.wait([housekeeping, *cancelled])


async def serve(
    options: ServeOptions, model: Model, listener: socket.socket, ready: Callable[[], None], *, first: bool
) -> None:
    _tune_process()
    async with open_service(options, model, first=first) as service:
        server = Server(service)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.handle_exit, number, None)
        # All that exists now lives as long as the process, so the garbage collector need never walk it again.
        gc.freeze()
        ready()
        await server.serve([listener])
        # Native libraries report as leaks whatever is not collected at exit.
        gc.unfreeze()


def _tune_process() -> None:
    # Each turn in flight holds two sockets, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    gc.set_threshold(50_000, 20, 100)
    # A turn passes between threads many times, and each time waits this long for one that is busy with a batch.
    sys.setswitchinterval(_SWITCH_SECONDS)
