"""The one fake engine: an HTTP server on loopback that speaks SGLang's wire, held to the real one's captures by a test.

    async with FakeSGLang(model_dir) as fake:
        fake.replies += ["Hello", [17, 18, 2], Reply("cut short", abort_after=1)]

As a process: python -m tests.fake_sglang --model DIR --port N [--delay S] [--log FILE]
"""

import argparse
import asyncio
import base64
import json
import random
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
import orjson
from aiohttp import web
from tokenizers import Tokenizer

SAMPLING_FIELDS = {
    *("max_new_tokens", "temperature", "top_p", "top_k", "min_p", "stop", "stop_token_ids", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "structural_tag", "stream_interval"),
}


def expected_logprob(context, token, temperature, version, mask_size=0):
    """What the fake reports for `token` after `context`: over a mask of that size, or over the vocabulary if 0."""
    return _logprob(_digest([*context, token]), temperature, version, mask_size)


def assert_exact(sample):
    """Check each trained token of a sample (a mapping of its arrays) against the tokens before it in that sample."""
    tokens = np.asarray(sample["tokens"], np.int32)
    for i in np.flatnonzero(sample["loss_mask"]):
        settings = float(sample["temperatures"][i]), int(sample["versions"][i]), int(sample["mask_sizes"][i])
        expected = _logprob(_digest(tokens[: i + 1]), *settings)
        assert abs(sample["logprobs"][i] - expected) < 1e-6, f"token {i} was not sampled in this context"


def expected_rows(tokens, shape, start=0):
    """The experts, or indexer top-k, that the fake reports for each position from `start` to the last but one."""
    sums = np.cumsum(np.asarray(tokens[:-1], np.int64) * np.arange(1, len(tokens)))[start:]
    return ((sums[:, None] + np.arange(shape[0] * shape[1])) % 61).astype(np.int32).reshape(-1, *shape)


def _digest(tokens):
    return zlib.crc32(np.asarray(tokens, np.int32).tobytes())


def _logprob(digest, temperature, version, mask_size):
    if mask_size == 1:
        return 0.0
    temperature = temperature if temperature >= 1e-6 else 1.0
    mixed = (digest + 7919 * round(temperature * 1000) + 104_729 * version) % 65_521
    return -(1 + mixed) / (32_768 if mask_size else 16_384)


@dataclass
class Reply:
    """A scripted reply. When one is cut and the queue is empty, a request that continues it gets the rest."""

    content: str | list[int] | None = None
    """Text, which is encoded and ended with EOS; exact token IDs; or None for random tokens."""
    delay: float = 0
    token_delay: float = 0
    gate: asyncio.Event | None = None
    gate_after: int = 0
    """The reply waits for `gate` once it has this many tokens."""
    abort_after: int | None = None
    abort_status: int | None = None
    abort_queued: bool = False
    """Abort as from the queue: no masks, and an incremental stream repeats its last ID."""
    next_version: int | None = None
    """The engine's version once this reply has ended."""
    null_logprob: int | None = None
    """The position of a token whose logprob is null."""
    status: int = 200
    die_after: int | None = None
    edit: Callable[[dict], object] | None = None
    """Changes each event, or the whole answer, in place before it is sent."""


@dataclass
class Job:
    body: dict
    reply: Reply
    tokens: list = field(default_factory=list)
    labels: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    masks: list = field(default_factory=list)
    mask_logprobs: list = field(default_factory=list)
    cached: int = 0
    sent: int = 0
    retractions: int = 0
    aborted: bool = False
    queued: bool = False
    wake: asyncio.Event = field(default_factory=asyncio.Event)


@cache
def _vocabulary(model_dir):
    tokenizer = Tokenizer.from_file(str(Path(model_dir, "tokenizer.json")))
    config = json.loads(Path(model_dir, "config.json").read_text())
    words = sorted(id for token, id in tokenizer.get_vocab().items() if token.lstrip("Ġ▁").encode().isalpha())
    return tokenizer, config["vocab_size"], np.ravel(config["eos_token_id"]).tolist(), words


def _json(body, status=200):
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _error(status, message):
    if status == 400:
        return _json({"error": {"message": message}}, 400)
    return _json({"object": "error", "message": message, "type": str(status), "param": None, "code": status}, status)


@dataclass
class FakeSGLang:
    model_dir: Path
    port: int = 0
    context_length: int = 4096
    incremental: bool = False
    key: str | None = None
    launch_label: str = "default"
    experts: tuple[int, int] | None = None
    indexer: tuple[int, int] | None = None
    mask_limit: int = 4096
    mask_width: int = 4
    """How many IDs a mask has, where top_k allows."""
    reply_length: int = 12
    """The length of an unscripted reply, with its EOS."""
    delay: float = 0
    token_delay: float = 0
    seed: int = 0
    original_logprobs: bool = False
    settings: dict = field(default_factory=dict)
    """Further fields of /server_info."""
    log: Path | None = None
    record: bool = True

    def __post_init__(self):
        self.tokenizer, self.vocab_size, self.eos, self._words = _vocabulary(self.model_dir)
        self.requests = []
        """The body of each /generate, but for the draw that checks a joining engine."""
        self.calls = []
        """The path and body of every other POST."""
        self.replies = deque()
        self.aborted = []
        """The request IDs that /abort_request was given."""
        self.load_error = None
        """Why every checkpoint fails to load. A path with "missing" in it always fails, and "truncated" kills."""
        self.jobs = {}
        self._random = random.Random(self.seed)
        self._runner = None
        self._deaths = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def version(self):
        return int(self.label) if self.label.isdigit() else 0

    @version.setter
    def version(self, version):
        self.label = str(version)

    @property
    def paused(self):
        return not self._running.is_set()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        """Start, or start again on the same port, with the launch weights."""
        await asyncio.gather(*self._deaths)
        self.label, self.model_path = self.launch_label, str(self.model_dir)
        self._running = asyncio.Event()
        self._running.set()
        self._started = time.monotonic()
        self._prefixes = deque(maxlen=64)
        self._unfinished = deque(maxlen=64)
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{name}", self._handle)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.01, keepalive_timeout=5, access_log=None
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self):
        """Die as under kill -9: every connection is dropped."""
        self._die()
        await asyncio.gather(*self._deaths)

    async def wait_for(self, count):
        """Return once that many requests have arrived."""
        async with asyncio.timeout(30):
            while len(self.requests) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.002)

    def drop_connections(self):
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    def _die(self):
        if runner := self._runner:
            self.drop_connections()
            self._runner = None
            self._deaths.append(asyncio.create_task(runner.cleanup()))

    async def _handle(self, request):
        name = request.match_info["name"]
        if self._runner is None:
            request.transport.abort()
            return web.Response()
        if (
            self.key
            and name not in ("health", "ready")
            and request.headers.get("authorization") != f"Bearer {self.key}"
        ):
            return _json({"error": "Unauthorized"}, 401)
        body = orjson.loads(await request.read() or b"{}")
        if name == "generate":
            return await self._generate(request, body)
        if request.method == "POST":
            self.calls.append((request.path, body))
        if name == "health":
            await self._running.wait()
        route = getattr(self, f"_on_{name}", None)
        return route(body) if route else _json({"detail": "Not Found"}, 404)

    def _on_health(self, _):
        return web.Response()

    def _on_ready(self, _):
        return web.Response(status=503 if self.paused else 200)

    def _on_model_info(self, _):
        return _json({"model_path": self.model_path, "is_generation": True, "weight_version": self.label})

    def _on_server_info(self, _):
        info = {
            "version": "0.5.23",
            "api_key": self.key,
            "weight_version": self.launch_label,
            "context_length": self.context_length,
            "max_req_input_len": self.context_length - 6,
            "sampling_mask_max_tokens": self.mask_limit,
            "incremental_streaming_output": self.incremental,
            "enable_return_routed_experts": self.experts is not None,
            "enable_return_indexer_topk": self.indexer is not None,
            "startup_time": {"load_weight": self._started},
        }
        return _json(info | self.settings)

    def _on_detokenize(self, body):
        skip = body.get("skip_special_tokens", True)
        return _json({"text": [self.tokenizer.decode(ids, skip_special_tokens=skip) for ids in body["tokens"]]})

    def _on_abort_request(self, body):
        rid = body.get("rid")
        if rid:
            self.aborted.append(rid)
        if body.get("abort_all") or rid in self.jobs:
            for other, job in self.jobs.items():
                if other.startswith(rid or ""):
                    job.aborted = True
                    job.wake.set()
        return web.Response()

    def _on_pause_generation(self, body):
        self._running.clear()
        mode = body.get("mode", "abort")
        if mode == "abort":
            self._on_abort_request({"abort_all": True})
        for job in self.jobs.values():
            if mode == "retract" and not job.queued:
                job.retractions += 1
                job.queued = True
        return _json({"message": "Generation paused successfully.", "status": "ok"})

    def _on_continue_generation(self, _):
        self._running.set()
        for job in self.jobs.values():
            job.queued = False
        return _json({"message": "Generation continued successfully.", "status": "ok"})

    def _on_flush_cache(self, _):
        if any(not job.queued and not job.aborted for job in self.jobs.values()):
            return web.Response(status=400, text="Flush cache failed.\n")
        self._prefixes.clear()
        return web.Response(text="Cache flushed.\n")

    def _on_update_weight_version(self, body):
        if body.get("abort_all_requests", True):
            self._on_abort_request({"abort_all": True})
        self.label = body["new_version"]
        return _json({"success": True, "message": f"Weight version updated to {self.label}", "new_version": self.label})

    def _on_update_weights_from_disk(self, body):
        if "truncated" in body["model_path"]:
            self._die()
        if self.load_error or "missing" in body["model_path"]:
            message = self.load_error or f"Failed to get weights iterator: {body['model_path']}."
            return _json({"success": False, "message": message, "num_paused_requests": 0}, 400)
        self.model_path, self.label = body["model_path"], body.get("weight_version", self.label)
        self._prefixes.clear()
        return _json({"success": True, "message": "Succeeded to update model weights.", "num_paused_requests": 0})

    async def _generate(self, request, body):
        probe = body.get("sampling_logprobs_mode") == "support" and body["sampling_params"]["max_new_tokens"] == 1
        if not probe and self.record:
            self.requests.append(body)
        if not probe and self.log:
            with self.log.open("ab") as file:
                file.write(orjson.dumps(body) + b"\n")
        await self._running.wait()
        if refusal := self._refusal(body):
            if not body.get("stream"):
                return _error(400, refusal)
            event = orjson.dumps({"error": {"message": refusal, "type": "invalid_request_error", "code": 400}})
            return web.Response(body=b"data: %s\n\ndata: [DONE]\n\n" % event, content_type="text/event-stream")
        if not 0 <= min(body["input_ids"]) <= max(body["input_ids"]) < self.vocab_size:
            self._die()
            return web.Response()
        reply = Reply() if probe else self._next_reply(body["input_ids"])
        if reply.status != 200:
            return _error(reply.status, "The request queue is full." if reply.status == 503 else "A scripted failure")
        rid = body.setdefault("rid", uuid.uuid4().hex)
        self.jobs[rid] = job = Job(body, reply)
        try:
            if not probe:
                await self._hold(job, asyncio.sleep, self.delay + reply.delay, when=self.delay + reply.delay)
            return await self._answer(request, job)
        finally:
            del self.jobs[rid]

    def _refusal(self, body):
        sampling, length = body["sampling_params"], len(body["input_ids"])
        if unknown := set(sampling) - SAMPLING_FIELDS:
            return f"Unexpected keyword argument {unknown.pop()!r}"
        if body.get("rid") in self.jobs:
            return "Duplicate request ID detected"
        if length + (sampling.get("max_new_tokens", 128) or 0) > self.context_length:
            return f"Requested token count exceeds the model's maximum context length of {self.context_length} tokens."
        if length >= self.context_length - 6:
            return f"Input length ({length} tokens) exceeds the maximum allowed length."
        if any(not 0 <= int(token) < self.vocab_size for token in sampling.get("logit_bias") or ()):
            return f"logit_bias must has keys in [0, {self.vocab_size - 1}]"
        if body.get("return_sampling_mask") and not 1 <= self._top_k(sampling) <= self.mask_limit:
            return f"return_sampling_mask requires top_k=1 for greedy sampling or finite 1 < top_k <= {self.mask_limit}"
        if body.get("routed_experts_start_len", 0) > length:
            return "routed_experts_start_len is higher than the number of input tokens"
        return None

    def _top_k(self, sampling):
        return 1 if sampling.get("temperature", 1) < 1e-6 else sampling.get("top_k", -1)

    def _next_reply(self, prompt):
        if self.replies:
            reply = self.replies.popleft()
            return reply if isinstance(reply, Reply) else Reply(reply)
        for start, whole in self._unfinished:
            if start <= len(prompt) < len(whole) and whole[: len(prompt)] == prompt:
                self._unfinished.remove((start, whole))
                return Reply(whole[len(prompt) :])
        return Reply()

    def _script(self, content):
        if content is None:
            return [*self._random.choices(self._words, k=self.reply_length - 1), self.eos[0]]
        if isinstance(content, str):
            return [*self.tokenizer.encode(content, add_special_tokens=False).ids, self.eos[0]]
        return [int(token) for token in content]

    async def _hold(self, job, wait, *args, when=True):
        """Wait for something, or for the job's abort."""
        if when:
            tasks = [asyncio.create_task(wait(*args)), asyncio.create_task(job.wake.wait())]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()

    async def _answer(self, request, job):
        stream = None
        if job.body.get("stream"):
            stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await stream.prepare(request)
        prompt, script = job.body["input_ids"], self._script(job.reply.content)
        job.cached = self._cached(job.body)
        finish = None
        try:
            finish = await self._sample(job, script, stream)
            if finish is None:
                return stream or web.Response()
            event = self._event(job, finish)
            self._prefixes.append((job.body.get("cache_salt"), np.array(prompt + job.tokens[:-1])))
            if job.reply.next_version is not None:
                self.version = job.reply.next_version
            if stream is None:
                return _json(event)
            await stream.write_eof(b"data: %s\n\ndata: [DONE]\n\n" % orjson.dumps(event))
        except ConnectionError:
            pass
        finally:
            if job.reply.content is not None and (finish is None or finish["type"] == "abort"):
                self._unfinished.appendleft((len(prompt), prompt + script))
        return stream

    def _cached(self, body):
        prompt, best = np.array(body["input_ids"][:-1]), 0
        for salt, known in self._prefixes:
            if salt == body.get("cache_salt") and (size := min(len(known), len(prompt))) > best:
                best = max(best, int(np.argmin(np.append(known[:size] == prompt[:size], False))))
        return best

    async def _sample(self, job, script, stream):
        """Returns the finish reason, or None if the server has died."""
        reply, sampling = job.reply, job.body["sampling_params"]
        digest, pace = _digest(job.body["input_ids"]), self.token_delay + reply.token_delay
        for count, token in enumerate(script):
            if reply.gate and count == reply.gate_after:
                await self._hold(job, reply.gate.wait)
            if pace:
                await asyncio.sleep(pace)
            while self.paused and not job.aborted:
                await self._hold(job, self._running.wait)
            if count == reply.die_after:
                await asyncio.sleep(0.02)
                return self._die()
            if count == reply.abort_after or job.aborted:
                if job.queued or reply.abort_queued or not count:
                    job.queued = True
                    status = {"status_code": reply.abort_status} if reply.abort_status else {}
                    return {"type": "abort", "message": "Abort in waiting queue", **status}
                return {"type": "abort", "message": "Aborted", "status_code": reply.abort_status, "err_type": None}
            digest = zlib.crc32(token.to_bytes(4, "little", signed=True), digest)
            self._append(job, token, digest)
            if finish := self._finish(job):
                return finish
            due = count == 0 or count + 1 - job.sent >= sampling.get("stream_interval", 1)
            if stream and due and count + 1 < len(script):
                await stream.write(b"data: %s\n\n" % orjson.dumps(self._event(job, None)))
        return {"type": "stop", "matched": script[-1]}

    def _append(self, job, token, digest):
        sampling = job.body["sampling_params"]
        temperature, null = sampling.get("temperature", 1), len(job.tokens) == job.reply.null_logprob
        job.tokens.append(token)
        job.labels.append(self.label)
        job.logprobs.append([None if null else _logprob(digest, temperature, self.version, 0), token, None])
        if job.body.get("return_sampling_mask"):
            size = min(self._top_k(sampling), self.mask_width)
            job.masks.append([(token + offset) % self.vocab_size for offset in range(size)])
            job.mask_logprobs.append(None if null else _logprob(digest, temperature, self.version, size))

    def _finish(self, job):
        sampling, token = job.body["sampling_params"], job.tokens[-1]
        if stops := sampling.get("stop"):
            stops = [stops] if isinstance(stops, str) else stops
            tail = self.tokenizer.decode(job.tokens[-1 - 4 * max(map(len, stops)) :], skip_special_tokens=False)
            for stop in stops:
                if stop in tail:
                    return {"type": "stop", "matched": stop}
        if not sampling.get("ignore_eos") and (token in self.eos or token in sampling.get("stop_token_ids", ())):
            return {"type": "stop", "matched": token}
        room = self.context_length - 2 - len(job.body["input_ids"])
        if len(job.tokens) >= min(sampling.get("max_new_tokens", 128) or room, room):
            return {"type": "length", "length": len(job.tokens)}
        return None

    def _event(self, job, finish):
        body, reduced = job.body, bool(finish) and finish["type"] == "abort" and job.queued
        deltas = body.get("stream") and self.incremental
        count = len(job.tokens) if body.get("stream") or not reduced else len(job.tokens) // 50 * 50
        part = slice(job.sent if deltas and not reduced else 0, count)
        job.sent = count
        meta = {"id": body["rid"], "finish_reason": finish, "weight_version": self.label, "completion_tokens": count}
        if body.get("return_logprob"):
            meta |= {"input_token_logprobs": [], "output_token_logprobs": job.logprobs[part]}
            meta["output_token_logprobs_length"] = count
            if body.get("top_logprobs_num"):
                meta["output_top_logprobs"] = [self._top(body, *entry[:2]) for entry in job.logprobs[part]]
        if not reduced:
            meta |= self._details(job, part, finish)
        if finish:
            meta |= {"weight_versions": self._spans(job.labels[:count]), "e2e_latency": 0.0}
            meta["weight_version"] = meta["weight_versions"][-1]["version"]
        ids = job.tokens[-1:] if deltas and reduced else job.tokens[part]
        event = {"text": self._text(job.tokens[part], finish), "output_ids": ids, "meta_info": meta}
        if job.reply.edit:
            event = orjson.loads(orjson.dumps(event))
            job.reply.edit(event)
        return event

    def _details(self, job, part, finish):
        body = job.body
        meta = {"prompt_tokens": len(body["input_ids"]), "num_retractions": job.retractions, "reasoning_tokens": 0}
        meta |= {"cached_tokens": job.cached, "cached_tokens_details": None, "dp_rank": None}
        if body.get("return_sampling_mask"):
            logprobs = job.mask_logprobs[part]
            if body.get("sampling_logprobs_mode") == "support":
                gap = 1 / body["sampling_params"].get("temperature", 1)
                rows = zip(logprobs, job.masks[part], strict=True)
                logprobs = [[best - gap * rank for rank in range(len(mask))] for best, mask in rows]
            meta |= {"output_token_sampling_mask": job.masks[part], "output_token_sampling_logprobs": logprobs}
            meta["output_token_sampling_mask_length"] = len(job.masks)
        captures = (
            ("routed_experts", self.experts, body.get("routed_experts_start_len", 0)),
            ("indexer_topk", self.indexer, 0),
        )
        for name, shape, start in captures:
            if finish and shape and body.get(f"return_{name}"):
                meta[name] = base64.b64encode(
                    expected_rows(body["input_ids"] + job.tokens, shape, start).tobytes()
                ).decode()
        return meta

    def _top(self, body, logprob, token):
        gap = 1 if self.original_logprobs else 1 / (body["sampling_params"].get("temperature", 1) or 1)
        ranks = range(body["top_logprobs_num"])
        return [[(logprob or 0) - gap * rank, (token + rank) % self.vocab_size, None] for rank in ranks]

    def _spans(self, labels):
        spans, start = [], 0
        for label, run in groupby(labels):
            spans.append({"version": label, "start": start, "end": (start := start + len(list(run)))})
        return spans or [{"version": self.label, "start": 0, "end": 0}]

    def _text(self, tokens, finish):
        matched = (finish or {}).get("matched")
        tokens = tokens[:-1] if isinstance(matched, int) else tokens
        text = self.tokenizer.decode([token for token in tokens if token >= 0])
        return text.partition(matched)[0] if matched and isinstance(matched, str) else text


async def _serve(options):
    async with FakeSGLang(**options, record=False) as fake:
        print(fake.url, flush=True)
        await asyncio.Event().wait()


def main():
    parser = argparse.ArgumentParser(description="A fake SGLang server. Prints its URL once it listens.")
    parser.add_argument("--model", dest="model_dir", type=Path, required=True)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--delay", type=float, default=0, help="seconds before each reply")
    parser.add_argument("--token-delay", type=float, default=0, help="seconds before each token")
    parser.add_argument("--log", type=Path, help="a file that gets each /generate body as a line of JSON")
    parser.add_argument("--context-length", type=int, default=4096)
    parser.add_argument("--reply-length", type=int, default=12)
    parser.add_argument("--mask-width", type=int, default=4)
    parser.add_argument("--incremental", action="store_true")
    asyncio.run(_serve(vars(parser.parse_args())))


if __name__ == "__main__":
    main()
