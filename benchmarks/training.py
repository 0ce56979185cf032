"""Agents and a trainer that keep a deployment busy, ride out its faults as real ones do, and hand all to an audit."""

import asyncio
import math
import random
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable

import aiohttp
import orjson

from benchmarks.audit import Audit, Transcript
from benchmarks.deployment import ADMIN_KEY, Deployment
from benchmarks.witness import read_logs

GROUP_SIZE = 4
_GROUPS_AT_ONCE = 24
_PATIENCE = 180
_BACKOFF = 0.4
_SHARE_STREAMED = 0.2
_SHARE_WITHOUT_RETRY_HEADER = 0.3
_SHARE_GIVING_UP = 0.2


class _Outage(Exception):
    """A 5xx, or a connection that broke."""


class Training:
    def __init__(
        self,
        deployment: Deployment,
        *,
        turns: int,
        groups: int,
        question_words: int = 0,
        share_dropped: float = 0,
        backlog: float = math.inf,
    ) -> None:
        """A session has `turns` turns, and a batch `groups` groups. Clients hang up on `share_dropped` of the calls.

        No group is begun while `backlog` sessions have not been pulled.
        """
        self.audit = Audit(deployment.model)
        self.counts: Counter[str] = Counter()
        self._deployment = deployment
        self._turns, self._groups, self._backlog = turns, groups, backlog
        self._question_words, self._share_dropped = question_words, share_dropped
        self._random = random.Random(0)
        self._members: dict[str, list[str]] = {}
        self._transcripts: dict[str, Transcript] = {}

    async def run(self, enough: Callable[[], bool], after_batch: Callable[[], Awaitable[None]] | None = None) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self._deployment.url, connector=connector) as self._http:
            async with asyncio.TaskGroup() as tasks:
                collectors = [tasks.create_task(self._collect(enough)) for _ in range(_GROUPS_AT_ONCE)]
                tasks.create_task(self._train(lambda: all(task.done() for task in collectors), after_batch))
                tasks.create_task(self._push(enough))
            # So that the last batch also takes the groups that are still waiting to be dropped.
            await self._play_group(careful=True)
            while await self._pull(1, timeout=0):
                pass
        self.audit.conclude(list(self._members), read_logs([engine.log for engine in self._deployment.engines]))

    async def _collect(self, enough: Callable[[], bool]) -> None:
        while not enough():
            await (self._play_group() if len(self._transcripts) < self._backlog else asyncio.sleep(0.05))

    async def _play_group(self, *, careful: bool = False) -> None:
        key = {"idempotency-key": secrets.token_hex(8)}
        group = orjson.loads(await self._admin("POST", "/groups", {"size": GROUP_SIZE}, key))
        ids = self._members[group["group_id"]] = [member["session_id"] for member in group["sessions"]]
        await asyncio.gather(*(self._play(id, reward, careful) for reward, id in enumerate(ids)))

    async def _play(self, id: str, reward: int, careful: bool) -> None:
        transcript = self._transcripts[id] = Transcript()
        marks_retries = self._random.random() > _SHARE_WITHOUT_RETRY_HEADER
        gives_up = self._random.random() < _SHARE_GIVING_UP and not careful
        messages = []
        for _ in range(self._turns):
            question = " ".join(secrets.token_hex(4) for _ in range(1 + self._question_words))
            messages.append({"role": "user", "content": question})
            answer = await self._ask(id, messages, marks_retries, gives_up)
            if answer is None:
                transcript.gave_up = True
                self.counts["agents that gave up"] += 1
                break
            messages.append({"role": "assistant", "content": answer})
            transcript.exchanges.append((question, answer))
            self.counts["turns answered"] += 1
        transcript.reward = 0 if transcript.gave_up else reward
        outcome = {"reward": transcript.reward, "all_calls_answered": careful}
        await self._admin("POST", f"/sessions/{id}/finish", outcome)

    async def _ask(self, id: str, messages: list[dict], marks_retries: bool, gives_up: bool) -> str | None:
        body = {"messages": messages, "top_k": 5, "stream": self._random.random() < _SHARE_STREAMED}
        hangs_up = marks_retries and self._random.random() < self._share_dropped
        attempt = 0
        async with asyncio.timeout(_PATIENCE):
            while True:
                headers = {"x-stainless-retry-count": str(attempt)} if marks_retries else {}
                try:
                    async with asyncio.timeout(self._random.uniform(0, 0.1) if hangs_up and not attempt else None):
                        return _content(await self._send("POST", f"/sessions/{id}/v1/chat/completions", body, headers))
                except TimeoutError:
                    self.counts["calls dropped by their client"] += 1
                except _Outage:
                    self.counts["calls that failed"] += 1
                    if gives_up:
                        return None
                attempt += 1
                await asyncio.sleep(_BACKOFF)

    async def _train(self, done: Callable[[], bool], after_batch: Callable[[], Awaitable[None]] | None) -> None:
        while (pulled := await self._pull(self._groups, timeout=1)) or not done():
            if pulled and after_batch:
                await after_batch()

    async def _pull(self, groups: int, timeout: float) -> bool:
        path = f"/batches/step-{self.counts['batches']}"
        batch = orjson.loads(await self._admin("PUT", path, {"groups": groups, "timeout": timeout}))
        if "group_ids" not in batch:
            return False
        seen = batch["group_ids"] + [group["group_id"] for group in batch["dropped_groups"]]
        trained = self.audit.check_batch(seen, await self._admin("GET", f"{path}/samples"), self._transcripts)
        for id in (id for group in seen for id in self._members[group]):
            transcript = self._transcripts.pop(id)
            if id not in trained:
                self.audit.check_untrained(id, await self._admin("GET", f"/sessions/{id}/samples"), transcript)
        await self._admin("DELETE", path)
        self.counts["batches"] += 1
        return True

    async def _push(self, enough: Callable[[], bool]) -> None:
        """Both kinds of update in turn. A pause can outlive the process that began it, so each is seen to its end."""
        while not enough():
            await asyncio.sleep(3)
            version = self.counts["pushes"] + 1
            if version % 3:
                await self._admin("PUT", "/weights", {"version": version, "model_path": f"/checkpoints/{version}"})
            else:
                await self._admin("POST", "/weights/pause")
                await self._admin("POST", "/weights/resume", {"version": version})
                await self._admin("PUT", "/weights", {"version": version, "model_path": f"/checkpoints/{version}"})
            self.counts["pushes"] += 1

    async def _admin(self, method: str, path: str, body: object = None, headers: dict | None = None) -> bytes:
        async with asyncio.timeout(_PATIENCE):
            while True:
                try:
                    return await self._send(method, path, body, {"x-api-key": ADMIN_KEY, **(headers or {})})
                except _Outage:
                    await asyncio.sleep(_BACKOFF)

    async def _send(self, method: str, path: str, body: object, headers: dict) -> bytes:
        try:
            async with self._http.request(method, path, data=body and orjson.dumps(body), headers=headers) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            raise _Outage from error
        if response.status > 500:
            raise _Outage
        if response.status >= 400:
            raise RuntimeError(f"{method} {path} gave {response.status}: {content.decode()}")
        return content


def _content(answer: bytes) -> str:
    if answer.startswith(b"{"):
        return orjson.loads(answer)["choices"][0]["message"]["content"]
    *events, last = [event.removeprefix(b"data: ") for event in answer.strip().split(b"\n\n")]
    chunks = [orjson.loads(event) for event in events]
    if last != b"[DONE]" or any("error" in chunk for chunk in chunks):
        raise _Outage
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
