"""An agent's side of each API, in bytes: history is joined from encoded pieces, and an answer is barely parsed."""

from typing import NamedTuple

import orjson
from msgspec import Raw, Struct
from msgspec.json import decode


class Heard(NamedTuple):
    echo: bytes
    """The reply as the next request repeats it."""
    call_id: str = ""


class _Choice(Struct):
    message: Raw


class _Answer(Struct):
    choices: list[_Choice] = []
    output: Raw = Raw()
    content: Raw = Raw()


class Chat:
    route, history, limit = "chat/completions", b"messages", "max_tokens"

    def ask(self, text: bytes, after: Heard | None) -> bytes:
        """`text` is a JSON string."""
        return b'{"role":"user","content":%b}' % text

    def hear(self, answer: bytes) -> Heard:
        return Heard(bytes(decode(answer, type=_Answer).choices[0].message))

    def said(self, answer: bytes) -> str:
        """The text that the agent got, for checking."""
        return str(orjson.loads(answer)["choices"][0]["message"]["content"])


class Streamed(Chat):
    """For sessions of one turn."""

    def hear(self, answer: bytes) -> Heard:
        return Heard(b"")

    def said(self, answer: bytes) -> str:
        events = answer.removesuffix(b"data: [DONE]\n\n").split(b"\n\n")[:-1]
        choices = [orjson.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
        return "".join(choice["delta"].get("content", "") for choice in choices)


class Tools(Chat):
    """Each reply reasons and calls a tool, and the next turn gives its result."""

    def ask(self, text: bytes, after: Heard | None) -> bytes:
        if after is None:
            return super().ask(text, after)
        return b'{"role":"tool","tool_call_id":"%b","content":%b}' % (after.call_id.encode(), text)

    def hear(self, answer: bytes) -> Heard:
        echo = super().hear(answer).echo
        return Heard(echo, orjson.loads(echo)["tool_calls"][0]["id"])

    def said(self, answer: bytes) -> str:
        message = orjson.loads(answer)["choices"][0]["message"]
        arguments = orjson.loads(message["tool_calls"][0]["function"]["arguments"])
        return str(message["reasoning_content"].strip() + arguments["text"])


class Responses(Chat):
    route, history, limit = "responses", b"input", "max_output_tokens"

    def hear(self, answer: bytes) -> Heard:
        return Heard(bytes(decode(answer, type=_Answer).output)[1:-1])

    def said(self, answer: bytes) -> str:
        return str(orjson.loads(answer)["output"][0]["content"][0]["text"])


class Messages(Chat):
    route = "messages"

    def hear(self, answer: bytes) -> Heard:
        return Heard(b'{"role":"assistant","content":%b}' % bytes(decode(answer, type=_Answer).content))

    def said(self, answer: bytes) -> str:
        return str(orjson.loads(answer)["content"][0]["text"])
