"""What goes to and comes from `POST /generate`. Sampling settings are always explicit, so no server default applies."""

import math
from dataclasses import dataclass

import msgspec
import numpy as np
import orjson
from msgspec import Raw

from engines.errors import EngineError, Faulty, Overloaded, Rejected
from engines.protocol import Request

UNLABELLED = "default"
_ABSENT = Raw(b"[]")
_STREAMS_PER_TOKEN = 8
_MOST_TOKENS_PER_EVENT = 8
_OWN_FAULTS = (
    "LoRA adapter ",
    "Got LoRA adapter ",
    "Failed to implicitly load LoRA adapter ",
    "The following requested LoRA adapters ",
    "Sampling support exceeds ",
)
"""How the 400s begin that blame a sound request: the server has lost an adapter, or ties have outgrown a mask."""


@dataclass(frozen=True, slots=True)
class Model:
    """What the wire leaves unsaid. The shapes are (layers, k), where capture is on."""

    vocab_size: int
    experts: tuple[int, int] | None = None
    indexer: tuple[int, int] | None = None


class FinishReason(msgspec.Struct):
    type: str
    matched: int | str | list[int] | None = None
    message: str | None = None
    status_code: int | None = None


class Span(msgspec.Struct):
    version: str
    start: int
    end: int


class Meta(msgspec.Struct):
    """Lists stay unparsed here, because a cumulative stream repeats them in every event."""

    weight_version: str
    completion_tokens: int
    finish_reason: FinishReason | None = None
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    num_retractions: int = 0
    weight_versions: list[Span] | None = None
    output_token_logprobs: Raw = _ABSENT
    output_top_logprobs: Raw = _ABSENT
    output_token_sampling_mask: Raw = _ABSENT
    output_token_sampling_logprobs: Raw = _ABSENT
    routed_experts: str | None = None
    indexer_topk: str | None = None


class Problem(msgspec.Struct):
    message: str = ""
    code: int = 500


class Event(msgspec.Struct):
    """A whole reply, one event of a stream, or an error in any of its three shapes."""

    output_ids: Raw = _ABSENT
    meta_info: Meta | None = None
    error: Problem | str | None = None
    message: str = ""


decode_event = msgspec.json.Decoder(Event).decode


def encode(request: Request, rid: str, *, incremental: bool, streams: int = 0) -> bytes:
    sampling: dict[str, object] = {
        "max_new_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "min_p": request.min_p,
        "frequency_penalty": request.frequency_penalty,
        "presence_penalty": request.presence_penalty,
        "repetition_penalty": request.repetition_penalty,
    }
    body: dict[str, object] = {
        "rid": rid,
        "input_ids": np.ascontiguousarray(request.tokens),
        "sampling_params": sampling,
        "return_logprob": True,
    }
    if request.stop:
        sampling["stop"] = request.stop
    if request.stop_tokens:
        sampling["stop_token_ids"] = request.stop_tokens
    if request.logit_bias:
        sampling["logit_bias"] = {str(token): bias for token, bias in request.logit_bias.items()}
    if request.grammar is not None:
        sampling["structural_tag"] = request.grammar
    if request.stream:
        body["stream"] = True
        # An event costs both sides far more than a token does, so events carry more tokens as streams multiply. So do
        # those of a cumulative stream that may be long, since its traffic grows with the square of the reply.
        for_length = 1 if incremental else math.ceil(request.max_new_tokens / 4096)
        sampling["stream_interval"] = min(max(1 + streams // _STREAMS_PER_TOKEN, for_length), _MOST_TOKENS_PER_EVENT)
    if request.masks:
        body["return_sampling_mask"] = True
    if request.top_logprobs:
        body["top_logprobs_num"] = request.top_logprobs
    if request.experts_from is not None:
        body |= {"return_routed_experts": True, "routed_experts_start_len": request.experts_from}
    if request.indexer_from is not None:
        body["return_indexer_topk"] = True
    if request.adapter is not None:
        body["lora_path"] = request.adapter
    if request.cache_salt:
        body["cache_salt"] = request.cache_salt
    try:
        return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError as error:
        raise Rejected(f"The request cannot be sent as JSON: {error}") from error


def version_of(label: str) -> int:
    if label == UNLABELLED:
        return 0
    if not (label.isascii() and label.isdigit() and len(label) <= 10 and int(label) < 2**31):
        raise ValueError(f"the weight version {label[:40]!r} is not a whole number")
    return int(label)


def complaint(body: bytes) -> str:
    """The message in the body of an HTTP error."""
    try:
        event = decode_event(body)
    except ValueError:
        return body[:200].decode(errors="replace").strip()
    return event.error.message if isinstance(event.error, Problem) else event.error or event.message


def failure(name: str, status: int, message: str) -> EngineError:
    if status == 400 and not message.startswith(_OWN_FAULTS):
        return Rejected(f"Engine {name} refused the request: {message}")
    if status in (429, 503):
        return Overloaded(f"Engine {name} has no room: {message}")
    return Faulty(f"Engine {name} failed with status {status}: {message}")
