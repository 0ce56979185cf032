"""What the store needs of a database."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol


class Rows(Protocol):
    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Connection(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Rows:
        """Run one statement, with `?` for each parameter. No transaction is begun unasked."""

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    types: Mapping[str, str]
    """Its spelling of the column types `serial` and `blob`."""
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


def marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
