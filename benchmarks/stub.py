"""An engine that costs almost nothing: it hands out the replies that it was loaded with, each once, as calls arrive.

It passes the router's admission check, and also answers Chat Completions as the peers ask for them.
"""

import argparse
import asyncio
import base64
import gc
import socket
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import orjson
import uvicorn
from msgspec import Raw, Struct
from starlette.types import Receive, Scope, Send
from tokenizers import Tokenizer

from benchmarks import draws
from benchmarks.answers import Answers, Form
from benchmarks.corpus import Ints

CONTEXT_LENGTH = 1_000_000
HEADROOM = 16
"""A request's `max_tokens` is this much more than its reply has, so the reply ends by itself."""

_ADMISSION_DRAW = (
    b'{"output_ids":[5],"meta_info":{"weight_version":"default","completion_tokens":1,'
    b'"finish_reason":{"type":"length","length":1},"output_token_logprobs":[[-1.0,5,null]],'
    b'"output_top_logprobs":[[[-1.0,5,null],[-2.0,6,null]]],"output_token_sampling_mask":[[5,6]],'
    b'"output_token_sampling_logprobs":[[-0.3133,-1.3133]]'
)


class Load(Struct):
    form: Form
    replies: dict[int, list[bytes]]
    """Tokens as int32, by the `max_tokens` of the requests that get them."""
    masks: bool = False
    delay: float = 0
    """Seconds before a reply, or between the steps of a stream."""
    gather: int = 0
    """No call is answered until this many have arrived."""
    first_prompt: int = 0
    turn_tokens: int = 0
    """With `first_prompt`, how long a prompt is taken to be that comes as messages: the stub does not tokenize."""


class _Sampling(Struct):
    max_new_tokens: int
    stream_interval: int = 1


class _Generate(Struct):
    input_ids: Raw
    sampling_params: _Sampling
    sampling_logprobs_mode: str = ""
    routed_experts_start_len: int = 0


class _Chat(Struct):
    messages: list[Raw]
    max_tokens: int


class Stub:
    def __init__(self, model: Path, *, incremental: bool, experts: bool) -> None:
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._answers = Answers(self._tokenizer)
        self._incremental = incremental
        self._experts = base64.b64encode(draws.experts().tobytes()) if experts else None
        self._load(Load("generate", {}))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks = [await receive()]
        while chunks[-1].get("more_body"):
            chunks.append(await receive())
        if chunks[-1]["type"] == "http.disconnect":
            return None
        body = b"".join([chunk.get("body", b"") for chunk in chunks])
        if scope["path"] == "/generate":
            answer = await self._generate(body)
        elif scope["path"] == "/v1/chat/completions":
            answer = await self._chat(body)
        else:
            known = self._control(scope["path"], body)
            return await _send(send, 404 if known is None else 200, orjson.dumps(known))
        self._bytes += len(body)
        if not isinstance(answer, bytes):
            return await self._stream(send, answer)
        self._bytes += len(answer)
        return await _send(send, 200, answer)

    def _control(self, path: str, body: bytes) -> object:
        match path:
            case "/load":
                self._load(msgspec.msgpack.decode(body, type=Load))
                return {}
            case "/traffic":
                return self._bytes
            case "/health" | "/ready" | "/abort_request":
                return {}
            case "/model_info" | "/get_model_info":
                return {"model_path": "model", "is_generation": True, "weight_version": "default"}
            case "/server_info" | "/get_server_info":
                return {
                    "version": "0.5.23",
                    "model_path": "model",
                    "max_req_input_len": CONTEXT_LENGTH - 6,
                    "incremental_streaming_output": self._incremental,
                    "enable_return_routed_experts": self._experts is not None,
                }
            case "/detokenize":
                return {"text": self._tokenizer.decode_batch(orjson.loads(body)["tokens"], False)}
        return None

    def _load(self, load: Load) -> None:
        def encoded(data: bytes) -> bytes:
            return data if load.form == "stream" else self._answers.encode(load.form, _ints(data), masks=load.masks)

        self._loaded, self._bytes, self._arrived = load, 0, 0
        self._gathered = asyncio.Event()
        self._replies = {limit: deque(map(encoded, replies)) for limit, replies in load.replies.items()}
        self._prompt_ids: dict[int, bytes] = {}

    async def _next(self, limit: int) -> bytes:
        self._arrived += 1
        if self._arrived >= self._loaded.gather:
            self._gathered.set()
        await self._gathered.wait()
        if self._loaded.delay:
            await asyncio.sleep(self._loaded.delay)
        return self._replies[limit].popleft()

    async def _generate(self, body: bytes) -> bytes | Iterator[bytes]:
        request = msgspec.json.decode(body, type=_Generate)
        length, sampling = bytes(request.input_ids).count(b",") + 1, request.sampling_params
        if request.sampling_logprobs_mode == "support":
            reply, sampled = _ADMISSION_DRAW, 1
        else:
            reply, sampled = await self._next(sampling.max_new_tokens), sampling.max_new_tokens - HEADROOM
            if self._loaded.form == "stream":
                interval = sampling.stream_interval
                return self._answers.events(_ints(reply), length, interval, incremental=self._incremental)
        if self._experts is None:
            return b'%b,"prompt_tokens":%d}}' % (reply, length)
        # A row's size is a multiple of three bytes, so rows can be cut from the encoded whole.
        row = len(self._experts) // len(draws.experts())
        rows = self._experts[request.routed_experts_start_len * row : (length + sampled - 1) * row]
        return b'%b,"prompt_tokens":%d,"routed_experts":"%b"}}' % (reply, length, rows)

    async def _chat(self, body: bytes) -> bytes:
        request, load = msgspec.json.decode(body, type=_Chat), self._loaded
        length = load.first_prompt + len(request.messages) // 2 * load.turn_tokens
        sampled = request.max_tokens - HEADROOM
        usage = orjson.dumps({"prompt_tokens": length, "completion_tokens": sampled, "total_tokens": length + sampled})
        reply = await self._next(request.max_tokens)
        if load.form != "vllm-chat":
            return b'%b,"usage":%b}' % (reply, usage)
        if length not in self._prompt_ids:
            some_tokens = _ints(load.replies[request.max_tokens][0])
            self._prompt_ids[length] = orjson.dumps(np.resize(some_tokens, length).tolist())
        return b'%b,"usage":%b,"prompt_token_ids":%b}' % (reply, usage, self._prompt_ids[length])

    async def _stream(self, send: Send, events: Iterator[bytes]) -> None:
        """All streams step together, as the requests of an engine's batch do."""
        loop, step = asyncio.get_running_loop(), self._loaded.delay
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        due = loop.time() // step * step
        for event in events:
            due += step
            await asyncio.sleep(due - loop.time())
            if event:
                self._bytes += len(event)
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _ints(data: bytes) -> Ints:
    return np.frombuffer(data, np.int32)


async def _send(send: Send, status: int, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def main() -> None:
    parser = argparse.ArgumentParser(description="The benchmark's engine. Prints its URL once it listens.")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--incremental", action="store_true")
    parser.add_argument("--experts", action="store_true")
    options = parser.parse_args()
    stub = Stub(options.model, incremental=options.incremental, experts=options.experts)
    gc.freeze()
    gc.set_threshold(100_000)
    with socket.create_server(("127.0.0.1", options.port), backlog=8192) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        config = uvicorn.Config(
            stub,
            loop="uvloop",
            http="httptools",
            lifespan="off",
            log_level="warning",
            proxy_headers=False,
            backlog=8192,
            timeout_keep_alive=3600,
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
