"""How each kind of system opens, finishes, shows and deletes a session, and what its record must hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import aiohttp
import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import ArrayLike

from benchmarks import draws
from benchmarks.answers import Form
from benchmarks.corpus import Ints
from benchmarks.meter import Meter
from benchmarks.shapes import Script

_JSON = {"content-type": "application/json"}


class Failed(Exception):
    """A call failed or a record is wrong, so no figure may be reported."""


async def call(http: aiohttp.ClientSession, method: str, url: str, body: bytes | None = None) -> bytes:
    async with http.request(method, url, data=body, headers=_JSON) as response:
        answer = await response.read()
    if response.status >= 300:
        raise Failed(f"{method} {url} gave {response.status}: {answer[:300].decode(errors='replace')}")
    return answer


def _expect(what: str, found: ArrayLike, expected: ArrayLike) -> None:
    if not np.array_equal(found, expected):
        raise Failed(f"The recorded {what} are not what they should be.")


@dataclass
class System:
    """Anything that answers Chat Completions and records nothing: a proxy, or the stub itself."""

    name: str
    url: str
    meter: Meter
    http: aiohttp.ClientSession

    form: ClassVar[Form] = "chat"
    records: ClassVar[bool] = False
    has_masks: ClassVar[bool] = False
    most_pulls: ClassVar[int | None] = 16
    """How many sessions of a round are pulled and checked. A peer takes up to a second for each."""

    async def create(self) -> str:
        """The session's URL."""
        return self.url

    async def finish(self, session: str) -> None:
        pass

    async def pull(self, session: str) -> bytes:
        return b""

    async def delete(self, session: str) -> None:
        pass

    def check(self, record: bytes, script: Script, prompts: Sequence[bytes], replies: Sequence[Ints]) -> None:
        pass


class Recorder(System):
    records = True

    async def create(self) -> str:
        created = orjson.loads(await call(self.http, "POST", f"{self.url}/sessions", b"{}"))
        return f"{self.url}/sessions/{created['session_id']}"

    async def delete(self, session: str) -> None:
        await call(self.http, "DELETE", session)


class Miles(Recorder):
    """It keeps the engine's masks with each turn, but leaves them out of its samples."""

    form = "sglang-chat"
    has_masks = True

    async def pull(self, session: str) -> bytes:
        return await call(self.http, "POST", f"{session}/samples", b"{}")

    def check(self, record: bytes, script: Script, prompts: Sequence[bytes], replies: Sequence[Ints]) -> None:
        arrays = safetensors.numpy.load(record)
        loss = arrays["loss_mask.0"] == 1
        _expect("tokens", arrays["tokens.0"][-len(loss) :][loss], np.concatenate(replies))
        _expect("logprobs", arrays["rollout_log_probs.0"][loss], np.concatenate([*map(draws.logprobs, replies)]))


class Rllm(Recorder):
    form = "vllm-chat"

    async def pull(self, session: str) -> bytes:
        return await call(self.http, "GET", f"{session}/traces")

    def check(self, record: bytes, script: Script, prompts: Sequence[bytes], replies: Sequence[Ints]) -> None:
        traces = orjson.loads(record)
        _expect("tokens", [trace["completion_token_ids"] for trace in traces], replies)
        _expect("logprobs", [trace["logprobs"] for trace in traces], [*map(draws.logprobs, replies)])
        if len(traces[-1]["prompt_token_ids"]) < script.shape.prompt:
            raise Failed("The prompt's tokens were not recorded.")


@dataclass
class Router(Recorder):
    experts: bool = False

    form = "generate"
    has_masks = True
    most_pulls = None

    async def finish(self, session: str) -> None:
        if orjson.loads(await call(self.http, "POST", f"{session}/finish", b'{"reward":1}'))["state"] != "finished":
            raise Failed("A session finished as failed.")

    async def pull(self, session: str) -> bytes:
        return await call(self.http, "GET", f"{session}/samples")

    def check(self, record: bytes, script: Script, prompts: Sequence[bytes], replies: Sequence[Ints]) -> None:
        arrays, shape = safetensors.numpy.load(record), script.shape
        loss = arrays["loss_mask"] == 1
        leaves = set(range(shape.turns)) - {shape.parent(turn) for turn in range(shape.turns)}
        _expect("branches", len(arrays["offsets"]) - 1, len(leaves))
        order = _order_of_loss(script, sorted(leaves))
        replies = [replies[turn] for turn in order]
        _expect("tokens", arrays["tokens"][loss], np.concatenate(replies))
        logprobs = [draws.logprobs(reply, masked=shape.masks) for reply in replies]
        _expect("logprobs", arrays["logprobs"][loss], np.concatenate(logprobs))
        if shape.masks:
            masks = [draws.masks(reply, script.tokenizer.get_vocab_size())[1] for reply in replies]
            _expect("masks", arrays["mask_ids"], np.concatenate(masks))
        if self.experts:
            _expect("routed experts", arrays["routed_experts"][:-1], draws.experts()[: len(loss) - 1])
        start = np.flatnonzero(loss)[-shape.sampled]
        context = arrays["tokens"][max(start - 2 * max(shape.prompt, shape.added), 0) : start]
        if orjson.loads(prompts[-1]).strip() not in script.tokenizer.decode(context.tolist()):
            raise Failed("The last prompt does not stand before its reply.")


def _order_of_loss(script: Script, leaves: list[int]) -> list[int]:
    """A turn has its loss in the first sample that holds it."""
    order: list[int] = []
    for leaf in leaves:
        path = [leaf]
        while (parent := script.shape.parent(path[-1])) is not None and parent not in order:
            path.append(parent)
        order += reversed(path)
    return order


PEERS: dict[str, type[System]] = {"miles": Miles, "rllm": Rllm, "smg": System}
