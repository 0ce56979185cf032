"""Write the samples of a session, a batch or all sessions to a Parquet or JSON Lines file."""

import asyncio
import os
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, BinaryIO, Self

from pydantic import model_validator
from tokenizers import Tokenizer

from router.client import Batch, Sample
from router.commands import terminal
from router.commands.answers import OVERVIEW, Overview, SessionPage
from router.commands.remote import Failed, Remote, talk
from router.commands.rows import JsonLines, Writer, read_tokenizer, row_of
from router.commands.selection import Selection
from router.commands.terminal import counted
from router.options import POSITIONAL
from sessions.errors import Unusable
from sessions.session import State

_SESSIONS_AT_ONCE = 8


class Options(Selection):
    file: Annotated[Path, POSITIONAL]
    """It ends in .parquet or .jsonl. One that exists is replaced, once the new one is whole."""
    in_state: State | None = None
    """Of all sessions, only those that are `open`, `finished` or `failed`."""
    text: bool = False
    """Add each sample's prompt and response as text."""
    tokenizer: str | None = None
    """For --text: a model's name on Hugging Face, or its folder. The router's model, unless given."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.file.suffix not in (".parquet", ".jsonl"):
            raise ValueError("the file's name must end in .parquet or .jsonl")
        if self.in_state and (self.session or self.batch):
            raise ValueError("--in-state chooses among all sessions, so it cannot go with --session or --batch")
        return self


def run(options: Options) -> int:
    if options.file.suffix == ".parquet" and not find_spec("pyarrow"):
        raise Unusable("Parquet needs the extra `parquet`. Install it, or export to a .jsonl file.")
    counts = talk(options, _export)
    report = f"Wrote {counted(counts['samples'], 'sample')} of {counted(counts['tokens'], 'token')} to {options.file}."
    freed = f" Left out: {counted(counts['freed'], 'session')} that the router freed meanwhile."
    terminal.write([report + (freed if counts["freed"] else "")])
    return 0


async def _export(remote: Remote, options: Options) -> Counter[str]:
    counts: Counter[str] = Counter()
    path, tokenizer = await options.path(remote), await _tokenizer(remote, options)
    samples = _of_one(remote, path, options) if path else _of_all(remote, options, counts)
    with _replacing(options.file) as file, closing(_writer(file, options)) as writer:
        async with aclosing(samples):
            async for sample in samples:
                writer.add(row_of(sample, tokenizer))
                counts.update(samples=1, tokens=len(sample))
        if not counts["samples"]:
            raise Unusable("There are no such samples, so nothing was written.")
    return counts


async def _tokenizer(remote: Remote, options: Options) -> Tokenizer | None:
    return read_tokenizer(options.tokenizer or (await remote.get(OVERVIEW, Overview)).model) if options.text else None


def _writer(file: BinaryIO, options: Options) -> Writer:
    if options.file.suffix == ".jsonl":
        return JsonLines(file)
    from router.commands.parquet import Parquet

    return Parquet(file, text=options.text)


@contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """The draft is in a folder of its own, since a temporary file would keep permissions that let nobody read it."""
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise Unusable(f"Cannot write {target}: {error.strerror or error}.") from None


async def _of_one(remote: Remote, path: str, options: Options) -> AsyncGenerator[Sample, None]:
    batch = await remote.samples(path, options.file.parent)
    with terminal.progress(len(batch), "samples") as progress:
        for sample in batch:
            yield sample
            progress.update()
            # Lets Ctrl-C in.
            await asyncio.sleep(0)


async def _of_all(remote: Remote, options: Options, counts: Counter[str]) -> AsyncGenerator[Sample, None]:
    stored = (await remote.get(OVERVIEW, Overview)).sessions
    with terminal.progress(
        stored[options.in_state] if options.in_state else sum(stored.values()), "sessions"
    ) as progress:
        async for ids in _ids(remote, options.in_state):
            for batch in await asyncio.gather(*(_unless_freed(remote, id, options.file.parent) for id in ids)):
                counts["freed"] += batch is None
                for sample in batch or ():
                    yield sample
            progress.update(len(ids))


async def _ids(remote: Remote, state: State | None) -> AsyncIterator[list[str]]:
    cursor: str | None = ""
    while cursor is not None:
        page = await remote.get("/sessions", SessionPage, state=state, cursor=cursor, limit=256)
        ids, cursor = [session.session_id for session in page.sessions], page.next_cursor
        for start in range(0, len(ids), _SESSIONS_AT_ONCE):
            yield ids[start : start + _SESSIONS_AT_ONCE]


async def _unless_freed(remote: Remote, session_id: str, scratch: Path) -> Batch | None:
    try:
        return await remote.samples(f"/sessions/{session_id}", scratch)
    except Failed:
        # A session that is freed in mid-answer shows only as a dropped connection.
        if (await remote.get("/sessions", SessionPage, id_prefix=session_id)).sessions:
            raise
        return None
