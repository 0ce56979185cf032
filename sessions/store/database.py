"""Transactions off the event loop. A write returns only after its commit, which it shares with its neighbours."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar, TypeVarTuple

from sessions.errors import Unavailable
from sessions.store.backend import Backend, Connection

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_READERS = 4


@dataclass(slots=True)
class _Write:
    query: Callable[..., Any]
    arguments: tuple[Any, ...]
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None


class Database:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._loop = asyncio.get_running_loop()
        self._connections: dict[int, Connection] = {}
        self._readers = ThreadPoolExecutor(_READERS, "store-reader")
        self._groups: SimpleQueue[list[_Write] | None] = SimpleQueue()
        self._waiting: list[_Write] = []
        self._committing = False
        self._writer = threading.Thread(target=self._write_groups, name="store-writer", daemon=True)
        self._writer.start()

    def read(self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments) -> asyncio.Future[Result]:
        def run() -> Result:
            with self._transaction(self.backend.begin_read) as connection:
                return query(connection, *arguments)

        return self._loop.run_in_executor(self._readers, run)

    def write(
        self, query: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Run `query` as if alone, and undo it if it raises. It may run twice, so it must change only the database."""
        future: asyncio.Future[Result] = self._loop.create_future()
        self._waiting.append(_Write(query, arguments, future))
        if not self._committing:
            self._committing = True
            self._loop.call_soon(self._send_group)
        return future

    async def close(self) -> None:
        with suppress(Unavailable):
            await self.write(lambda _: None)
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
            except Unavailable as error:
                for write in group:
                    write.error = error
            self._loop.call_soon_threadsafe(self._settle, group)

    def _commit(self, group: list[_Write]) -> None:
        """Savepoints would double the statements of a turn, so they are used only once a write has failed."""
        try:
            with self._transaction(self.backend.begin_write) as connection:
                for write in group:
                    write.result = write.query(connection, *write.arguments)
        except Unavailable:
            raise
        except Exception:
            with self._transaction(self.backend.begin_write) as connection:
                for write in group:
                    self._isolated(connection, write)

    def _isolated(self, connection: Connection, write: _Write) -> None:
        connection.execute("SAVEPOINT write")
        try:
            write.result = write.query(connection, *write.arguments)
        except Exception as error:
            write.error = error
            connection.execute("ROLLBACK TO write")
        connection.execute("RELEASE write")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        thread = threading.get_ident()
        try:
            if thread not in self._connections:
                self._connections[thread] = self.backend.connect()
            connection = self._connections[thread]
            connection.execute(begin)
            try:
                yield connection
            except self.backend.failures:
                raise
            except Exception:
                connection.execute("ROLLBACK")
                raise
            connection.execute("COMMIT")
        except self.backend.failures as error:
            # Closing rolls back whatever state the connection was left in.
            if broken := self._connections.pop(thread, None):
                broken.close()
            raise Unavailable(f"The store is not available: {error}.", code="store_unavailable") from error
