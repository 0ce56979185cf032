"""Ends a text at its first stop string. No part of that string is ever let through, however the text arrives."""


class StopStrings:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self.matched: str | None = None
        self.held = ""
        self._stops = [stop for stop in stops if stop]

    def feed(self, text: str) -> str:
        if self.matched is not None:
            return ""
        text = self.held + text
        # The one that is complete first wins, since a stream cannot wait for another that began earlier.
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            _, start, self.matched = min(found)
            self.held = ""
            return text[:start]
        safe = len(text)
        for stop in self._stops:
            safe = min(safe, _start_of_unfinished(text, stop))
        self.held = text[safe:]
        return text[:safe]


def _start_of_unfinished(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
