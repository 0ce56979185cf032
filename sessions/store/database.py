"""Transactions off the event loop. A write returns only after its commit, which it shares with its neighbours."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar, TypeVarTuple

from sessions.errors import Unavailable
from sessions.store import processes
from sessions.store.backend import Backend, Connection

Arguments = TypeVarTuple("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

_READERS = 4


@dataclass(slots=True)
class _Write:
    query: Callable[..., Any]
    arguments: tuple[Any, ...]
    future: asyncio.Future[Any]
    together: bool
    result: Any = None
    error: Exception | None = None


class Database:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.on_transaction: Callable[[str, float], None] = lambda kind, seconds: None
        """Told, on the transaction's thread, whether it was a `read` or a `write`, and how long it took."""
        self.process = secrets.randbits(62)
        """This process's key, among those that use the store."""
        self.failure: Unavailable | None = None
        """Why the latest commit failed, if it did."""
        self._joined = self._draining = False
        self._unreachable = (0.0, "")
        """When the latest attempt to connect that failed was begun, and why it failed."""
        self._loop = asyncio.get_running_loop()
        self._connections: dict[int, Connection] = {}
        self._readers = ThreadPoolExecutor(_READERS, "store-reader")
        self._groups: SimpleQueue[list[_Write] | None] = SimpleQueue()
        self._waiting: list[_Write] = []
        self._committing = False
        self._writer = threading.Thread(target=self._write_groups, name="store-writer", daemon=True)
        self._writer.start()

    def read(self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> asyncio.Future[Result]:
        asked_at = time.monotonic()

        def run() -> Result:
            # Else each read in the queue would wait in turn for a server that has hung.
            if asked_at < self._unreachable[0]:
                raise _unavailable(self._unreachable[1])
            with self._transaction(self.backend.begin_read) as connection:
                return query(connection, *arguments)

        return self._loop.run_in_executor(self._readers, run)

    def write(
        self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Run `query` as if alone, and undo it if it raises. It may run twice, so it must change only the database."""
        return self._enqueue(query, arguments, together=False)

    def write_together(
        self, query: Callable[[Connection, Sequence[Item]], Sequence[Result]], item: Item
    ) -> asyncio.Future[Result]:
        """As `write`, but `query` gets the items of a whole commit at once, and gives a result for each."""
        return self._enqueue(query, (item,), together=True)

    def _enqueue(self, query: Callable[..., Any], arguments: tuple[Any, ...], *, together: bool) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        self._waiting.append(_Write(query, arguments, future, together))
        if not self._committing:
            self._committing = True
            self._loop.call_soon(self._send_group)
        return future

    async def join(self) -> None:
        """From now until `close`, losing this process counts as an interruption. It must write every few seconds."""
        await self.write(processes.join, self.process)
        self._joined = True

    async def drain(self) -> None:
        """This process takes no more connections."""
        self._draining = True
        await self.write(processes.drain, self.process)

    async def close(self) -> None:
        with suppress(Unavailable):
            await (self.write(processes.leave, self.process) if self._joined else self.write(lambda _: None))
        self._groups.put(None)
        await asyncio.to_thread(self._writer.join)
        await asyncio.to_thread(self._readers.shutdown)
        for connection in self._connections.values():
            connection.close()

    def _send_group(self) -> None:
        self._committing = bool(self._waiting)
        if self._committing:
            self._groups.put(self._waiting)
            self._waiting = []

    def _settle(self, group: list[_Write]) -> None:
        for write in group:
            if write.future.cancelled():
                continue
            if write.error is None:
                write.future.set_result(write.result)
            else:
                write.future.set_exception(write.error)
        self._send_group()

    def _write_groups(self) -> None:
        while group := self._groups.get():
            try:
                self._commit(group)
                self.failure = None
            except Unavailable as error:
                self.failure = error
                for write in group:
                    write.error = error
            self._loop.call_soon_threadsafe(self._settle, group)

    def _commit(self, group: list[_Write]) -> None:
        """Savepoints would double the statements of a turn, so they are used only once a write has failed."""
        try:
            with self._transaction(self.backend.begin_write) as connection:
                _run(connection, group)
        except Unavailable:
            raise
        except Exception:
            with self._transaction(self.backend.begin_write) as connection:
                for write in group:
                    self._isolated(connection, write)

    def _isolated(self, connection: Connection, write: _Write) -> None:
        connection.execute("SAVEPOINT write")
        try:
            _run(connection, [write])
        except self.backend.failures:
            raise
        except Exception as error:
            write.error = error
            connection.execute("ROLLBACK TO write")
        connection.execute("RELEASE write")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        start = time.perf_counter()
        try:
            connection = self._begin(begin)
            try:
                yield connection
            except self.backend.failures:
                raise
            except Exception:
                connection.execute("ROLLBACK")
                raise
            connection.execute("COMMIT")
            self.on_transaction("read" if begin == self.backend.begin_read else "write", time.perf_counter() - start)
        except self.backend.failures as error:
            self._disconnect()
            raise _unavailable(error) from error

    def _begin(self, begin: str) -> Connection:
        if connection := self._connections.get(threading.get_ident()):
            # It may have been cut while it was idle, which says nothing of the database now.
            with suppress(*self.backend.failures):
                connection.execute(begin)
                return connection
            self._disconnect()
        connection = self._connect()
        if self._joined and threading.current_thread() is self._writer:
            connection.execute(begin)
            processes.rejoin(connection, self.process, draining=self._draining)
            connection.execute("COMMIT")
        connection.execute(begin)
        return connection

    def _connect(self) -> Connection:
        start = time.monotonic()
        try:
            connection = self._connections[threading.get_ident()] = self.backend.connect()
        except self.backend.failures as error:
            self._unreachable = start, str(error)
            raise
        return connection

    def _disconnect(self) -> None:
        """Closing rolls back whatever state the connection was left in."""
        if broken := self._connections.pop(threading.get_ident(), None):
            broken.close()


def _unavailable(cause: object) -> Unavailable:
    return Unavailable(f"The store is not available: {cause}.", code="store_unavailable")


def _run(connection: Connection, group: list[_Write]) -> None:
    """None of a group's writes has returned yet, so any order among them is a right one."""
    alike: dict[Callable[..., Any], list[_Write]] = {}
    for write in group:
        if write.together:
            alike.setdefault(write.query, []).append(write)
        else:
            write.result = write.query(connection, *write.arguments)
    for query, writes in alike.items():
        results = query(connection, [write.arguments[0] for write in writes])
        for write, result in zip(writes, results, strict=True):
            write.result = result
