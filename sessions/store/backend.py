"""What the store needs of a database."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

RESERVE = 512 * 2**20
"""Bytes of disk that are kept for the sessions that are open."""


class Rows(Protocol):
    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Connection(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Rows:
        """Run one statement, with `?` for each parameter. No transaction is begun unasked."""

    def hold(self, key: int) -> None:
        """Hold a key until this connection ends, however that comes about."""

    def unheld(self, keys: Sequence[int]) -> list[int]:
        """Those of the keys that no connection of any process holds."""

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    types: Mapping[str, str]
    """Its spelling of the column types `serial` and `blob`, and of the collation `bytewise`."""
    begin_write: str
    """Begins a transaction, and waits until no other process is writing."""
    begin_read: str
    """Begins a transaction that sees one snapshot."""
    failures: tuple[type[Exception], ...]
    """What it raises when it is down or full."""

    def connect(self) -> Connection: ...

    def reclaim(self, connection: Connection) -> bool:
        """Give some of the space of deleted rows back, quickly. True if there is more."""

    def nearly_full(self) -> bool: ...


def nearly_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < RESERVE
