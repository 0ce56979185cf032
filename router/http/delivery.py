"""Sending a call's answer to one client, whole or as a stream, for as long as that client stays."""

import asyncio

from starlette.types import Receive, Send

from router import metrics
from router.calls import Call
from router.dialects.protocol import Completion, Translation
from router.http.asgi import send_json
from router.problems import Problem

_STREAM_START = {
    "type": "http.response.start",
    "status": 200,
    "headers": [
        (b"content-type", b"text/event-stream"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ],
}


class Delivery:
    def __init__(self, call: Call, translation: Translation, send: Send, heartbeat: float) -> None:
        self._call = call
        self._translation = translation
        self._send = send
        self._heartbeat = heartbeat
        self._news = asyncio.Event()
        self._gone = False
        self._beat_due = False

    async def run(self, receive: Receive) -> Problem | None:
        """Gives the call's problem if it can still be sent as an HTTP error."""
        # The body has been read, so the only message left is the one that says that the client has gone.
        watcher = asyncio.ensure_future(receive())
        watcher.add_done_callback(self._on_gone)
        try:
            with self._call.listening(self._news.set):
                return await (self._stream() if self._translation.request.stream else self._whole())
        finally:
            watcher.remove_done_callback(self._on_gone)
            watcher.cancel()

    def _on_gone(self, _: object) -> None:
        self._gone = True
        self._news.set()

    async def _whole(self) -> Problem | None:
        while self._call.result is None and not self._gone:
            await self._news.wait()
            self._news.clear()
        result = self._call.result
        if not isinstance(result, Completion):
            return result
        await send_json(self._send, 200, self._translation.reply(result))
        return None

    async def _stream(self) -> Problem | None:
        """The status line waits for the first token or heartbeat, so that an early failure is one that SDKs retry."""
        call, translation = self._call, self._translation
        begun, sent = False, 0
        self._beat(first=True)
        try:
            while not self._gone:
                self._news.clear()
                result, steps = call.result, call.steps[sent:]
                if isinstance(result, Problem) and not begun:
                    return result
                if call.prompt_tokens is None or not (steps or result or self._beat_due):
                    await self._news.wait()
                    continue
                events = [] if begun else [translation.begin(call.key, call.prompt_tokens)]
                events += map(translation.step, steps)
                if isinstance(result, Problem):
                    metrics.refusals.labels(result.code).inc()
                    events.append(translation.fail(result))
                elif result is not None:
                    events.append(translation.end(result))
                body = b"".join(events) or (translation.heartbeat() if self._beat_due else b"")
                self._beat_due, sent = False, sent + len(steps)
                if not begun:
                    begun = True
                    await self._send(_STREAM_START)
                await self._send({"type": "http.response.body", "body": body, "more_body": result is None})
                if result is not None:
                    break
        finally:
            self._timer.cancel()
        return None

    def _beat(self, first: bool = False) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._heartbeat, self._beat)
        if not first:
            self._beat_due = True
            self._news.set()
