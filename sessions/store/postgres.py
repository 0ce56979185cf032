"""PostgreSQL, made to behave as SQLite does: writers take turns, and a commit that has returned is on disk.

No call waits long for a server that has hung, and no process that has hung keeps the others waiting for long.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from psycopg.abc import Buffer, PQGen
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.types.numeric import Int8BinaryDumper
from psycopg.types.string import StrDumperUnknown

from sessions.errors import Unusable
from sessions.store.backend import Rows, nearly_full

Result = TypeVar("Result")

ANSWER_SECONDS = 15
"""For the server to answer a statement."""
STALL_SECONDS = 5
"""For a process to send its next statement while it is the one that may write."""
SILENCE_SECONDS = 15
"""For a process to send anything at all. It writes every second."""

_DEFAULTS: dict[str, str | int | None] = {
    "connect_timeout": 5,
    "application_name": "rollout-router",
    "client_encoding": "UTF8",
}
# Every query is written for an index. A plan that was made while a table was small would go on scanning it.
_SETTINGS = f"""
    SET enable_seqscan = off; SET jit = off;
    SET lock_timeout = '{ANSWER_SECONDS}s'; SET tcp_user_timeout = '{SILENCE_SECONDS}s';
    SELECT set_config(name, 'on', false) FROM pg_settings WHERE name = 'synchronous_commit' AND setting = 'off';
    SELECT set_config(name, 'lz4', false) FROM pg_settings
    WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)
"""


class _Failure(Exception):
    """The first line of the server's or the driver's message. The others may quote a row."""


class _Text(StrDumperUnknown):
    """PostgreSQL's text cannot hold NUL. Nothing that is stored has one, but an ID that is looked for may."""

    def dump(self, obj: str) -> Buffer | None:
        return super().dump(obj.replace("\0", "\ufffd"))


class _Impatient(psycopg.Connection[tuple[Any, ...]]):
    def wait(self, gen: PQGen[Result], interval: float = 1, timeout: float | None = None) -> Result:
        return super().wait(gen, interval, ANSWER_SECONDS)


class _Connection:
    def __init__(self, parameters: str) -> None:
        self._held: int | None = None
        with _reported():
            self._connection = _Impatient.connect(parameters, autocommit=True)
            # Whatever the values, a statement has the same types, and so is prepared only once.
            self._connection.adapters.register_dumper(int, Int8BinaryDumper)
            self._connection.adapters.register_dumper(str, _Text)
            self._connection.prepared_max = 500
            self._cursor = psycopg.RawCursor(self._connection)
            self._cursor.execute(_SETTINGS)

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Rows:
        # Only a statement with no parameters may be several in one, and then its rows must come as text.
        several = not parameters and ";" in sql
        with _reported():
            cursor = self._cursor.execute(_numbered(sql), parameters, binary=not several)
            return _Fetched(cursor.fetchall() if cursor.rownumber is not None else ())

    def hold(self, key: int) -> None:
        self._held = key
        self.execute(f"SELECT pg_advisory_lock_shared({key}); SET idle_session_timeout = '{SILENCE_SECONDS}s'")

    def unheld(self, keys: Sequence[int]) -> list[int]:
        if not (others := [key for key in keys if key != self._held]):
            return []
        query = "SELECT key FROM unnest(CAST(? AS BIGINT[])) AS key WHERE pg_try_advisory_xact_lock(key)"
        return [key for (key,) in self.execute(query, (others,))]

    def close(self) -> None:
        self._connection.close()


class _Fetched(list[Any]):
    def fetchone(self) -> Any:
        return self[0] if self else None

    def fetchall(self) -> list[Any]:
        return self


class PostgreSQL:
    # Each statement of a writer must see what was committed while it waited, so it cannot keep one snapshot.
    begin_write = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
                      SET LOCAL idle_in_transaction_session_timeout = '{STALL_SECONDS}s';
                      SELECT pg_advisory_xact_lock(0, 0)"""
    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

    def __init__(self, url: str, disk: Path) -> None:
        """A server does not tell how full its disk is. If `disk` exists, it is taken for a folder on that disk."""
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            # The driver's message quotes the URL.
            raise Unusable("--database is not a URL that libpq can read. Check its escapes and parameters.") from None
        self.name = f"the PostgreSQL database {given.get('dbname', 'of that user')}"
        self.types: Mapping[str, str] = {
            "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
            "blob": "BYTEA",
            "bytewise": '"C"',
        }
        self.failures: tuple[type[Exception], ...] = (_Failure,)
        self._parameters = make_conninfo("", **(_DEFAULTS | given))
        self._disk = disk

    def connect(self) -> _Connection:
        return _Connection(self._parameters)

    def reclaim(self, connection: object) -> bool:
        """Autovacuum does it."""
        return False

    def nearly_full(self) -> bool:
        return self._disk.is_dir() and nearly_full(self._disk)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise _Failure(str(error).partition("\n")[0].rstrip(".")) from None


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> str:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
