"""Cuts a reply's text into content, reasoning and calls, in linear time and at the same places however it arrives.

transformers' `ResponseParser` reads each call, but does not do the cutting: it forgets the delimiters of a call that
proves malformed, and copies the whole reply for every chunk.
"""

from typing import NamedTuple

import regex

from sessions.replies.layout import Region

_LOOKBEHIND = 16
_SHORT_WAIT = 64


class Segment(NamedTuple):
    region: Region
    text: str
    """As sampled. For a call, all of it with its delimiters."""
    call: str | None = None
    """For a call that was closed, the same without its closing delimiter."""


class Splitter:
    def __init__(self, outermost: Region, prefill: str) -> None:
        """`prefill` is what the prompt wrote of the reply. It can open a region, but is in no segment."""
        self._region = outermost
        self._buffer = prefill
        self._position = 0
        self._sampled_from = len(prefill)
        self._wait_until = 0
        self._call: list[str] = []

    def feed(self, text: str) -> list[Segment]:
        self._buffer += text
        if len(self._buffer) < self._wait_until:
            return []
        segments: list[Segment] = []
        self._advance(segments, final=False)
        self._forget()
        return segments

    def finish(self, text: str, stop_token: str) -> list[Segment]:
        """Takes the last of the text. The stop token can close a call, but is in no segment."""
        self._buffer += text
        segments: list[Segment] = []
        self._advance(segments, final=True)
        if self._region.kind == "call":
            segments.append(self._last_call("".join(self._call), stop_token))
        return segments

    def _last_call(self, text: str, stop_token: str) -> Segment:
        for match in self._region.delimiter.finditer(text + stop_token, max(len(text) - _LOOKBEHIND, 0)):
            if match.end() > len(text) and self._target(match) is not self._region:
                return Segment(self._region, text, text[: match.start()])
        return Segment(self._region, text)

    def _advance(self, segments: list[Segment], *, final: bool) -> None:
        buffer = self._buffer
        undecided: dict[Region, int] = {}
        searched_from = self._position
        stalls = 0
        while True:
            region = self._region
            limit = len(buffer) + 1 if final else undecided.get(region, -1)
            if limit < searched_from:
                partial = region.undecided.search(buffer, searched_from, partial=True)
                limit = undecided[region] = partial.start() if partial else len(buffer)
            match = region.delimiter.search(buffer, searched_from) if searched_from <= len(buffer) else None
            if match is None or match.start() >= limit:
                return self._take(segments, min(limit, len(buffer)))
            if not final and buffer[match.end() : match.end() + 2] in ("", "\n"):
                return self._take(segments, match.start())  # It may rest on a `$` or a `\Z`.
            self._cross(segments, match)
            # Delimiters that are all empty would lead in a circle.
            stalls = stalls + 1 if match.end() == searched_from else 0
            searched_from = match.end() + (stalls > 2)

    def _target(self, match: regex.Match[str]) -> Region:
        return self._region.exits[match.lastgroup or ""]

    def _cross(self, segments: list[Segment], match: regex.Match[str]) -> None:
        source, target = self._region, self._target(match)
        self._take(segments, match.start())
        if target.kind == "call":
            self._call.append(match[0])
        elif source.kind == "call":
            call = "".join(self._call)
            segments.append(Segment(source, call + match[0], call))
            self._call = []
        self._region, self._position = target, match.end()

    def _take(self, segments: list[Segment], end: int) -> None:
        text = self._buffer[max(self._position, self._sampled_from) : end]
        self._position = end
        if self._region.kind == "call":
            self._call.append(text)
        elif text and self._region.kind:
            segments.append(Segment(self._region, text))

    def _forget(self) -> None:
        if (spent := self._position - _LOOKBEHIND) > 0:
            self._buffer = self._buffer[spent:]
            self._position = _LOOKBEHIND
            self._sampled_from -= spent
        # Text that stays undecided is searched again each time, so a long stretch must grow by a share first.
        held = len(self._buffer) - self._position
        self._wait_until = len(self._buffer) + held // 4 if held > _SHORT_WAIT else 0
