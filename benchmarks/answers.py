"""A reply in each wire form that a system asks of its engine, encoded ahead but for what depends on the request."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

import orjson
from tokenizers import Tokenizer

from benchmarks import draws
from benchmarks.corpus import Ints

Form = Literal["generate", "stream", "chat", "sglang-chat", "vllm-chat"]
Fields = dict[str, object]

_ID = "0cd8735f457242f0894890c3031c1808"
_EVERY_EVENT: Fields = {"id": _ID, "weight_version": "default", "num_retractions": 0, "input_token_logprobs": []}
_EVERY_EVENT |= {"reasoning_tokens": 0, "cached_tokens": 0, "cached_tokens_details": None, "dp_rank": None}
_EVENT = (
    b'data: {"text":"%b","output_ids":[%b],"meta_info":{%b,"output_token_logprobs":[%b],'
    b'"output_token_logprobs_length":%d,"completion_tokens":%d,"prompt_tokens":%d}}\n\n'
)


def _inner(value: object) -> bytes:
    return orjson.dumps(value)[1:-1]


class Answers:
    """Each form is a JSON object without its closing braces, so that the stub can add fields."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocab_size: int = tokenizer.get_vocab_size()
        self._words: list[str] = tokenizer.decode_batch([[token] for token in range(self._vocab_size)], False)

    def encode(self, form: Form, tokens: Ints, *, masks: bool) -> bytes:
        text = "".join([self._words[token] for token in tokens[:-1].tolist()])
        if form == "generate":
            whole = {"text": text, "output_ids": tokens.tolist(), "meta_info": self._meta(tokens, masks)}
            return orjson.dumps(whole)[:-2]
        choice: Fields = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        if form == "sglang-chat":
            choice |= {"logprobs": self._chat_logprobs(tokens), "meta_info": self._meta(tokens, masks)}
        elif form == "vllm-chat":
            choice |= {"logprobs": self._chat_logprobs(tokens), "token_ids": tokens.tolist()}
        head = {"id": _ID, "object": "chat.completion", "created": 1_800_000_000, "model": "model"}
        return orjson.dumps(head | {"choices": [choice]})[:-1]

    def events(self, tokens: Ints, prompt_tokens: int, interval: int, *, incremental: bool) -> Iterator[bytes]:
        """What a stream gets at each of the engine's steps: nothing, between two events."""
        running, last = _inner(_EVERY_EVENT | {"finish_reason": None}), _inner(_EVERY_EVENT | _ending(tokens))
        text, ids, entries = bytearray(), bytearray(), bytearray()
        for count, (token, logprob) in enumerate(_scored(tokens), 1):
            ended = count == len(tokens)
            text += b"" if ended else _inner(self._words[token])
            ids += b",%d" % token
            entries += b",[%r,%d,null]" % (logprob, token)
            if not ended and (count - 1) % interval:
                yield b""
                continue
            yield _EVENT % (text, ids[1:], last if ended else running, entries[1:], count, count, prompt_tokens)
            if incremental:
                text, ids, entries = bytearray(), bytearray(), bytearray()

    def _meta(self, tokens: Ints, masks: bool) -> Fields:
        meta = _EVERY_EVENT | _ending(tokens)
        meta |= {"completion_tokens": len(tokens), "output_token_logprobs_length": len(tokens)}
        meta["output_token_logprobs"] = [(logprob, token, None) for token, logprob in _scored(tokens)]
        if masks:
            sizes, ids = draws.masks(tokens, self._vocab_size)
            flat, bounds = ids.tolist(), pairwise([0, *sizes.cumsum().tolist()])
            meta["output_token_sampling_mask"] = [flat[start:end] for start, end in bounds]
            meta["output_token_sampling_logprobs"] = draws.logprobs(tokens, masked=True).tolist()
            meta["output_token_sampling_mask_length"] = len(tokens)
        return meta

    def _chat_logprobs(self, tokens: Ints) -> Fields:
        words = ((self._words[token], logprob) for token, logprob in _scored(tokens))
        entries = [{"token": w, "bytes": list(w.encode()), "logprob": p, "top_logprobs": []} for w, p in words]
        return {"content": entries}


def _scored(tokens: Ints) -> Iterator[tuple[int, float]]:
    return zip(tokens.tolist(), draws.logprobs(tokens).tolist(), strict=True)


def _ending(tokens: Ints) -> Fields:
    return {
        "finish_reason": {"type": "stop", "matched": int(tokens[-1])},
        "weight_versions": [{"version": "default", "start": 0, "end": len(tokens)}],
        "e2e_latency": 0.5925599860001967,
        "response_sent_to_client_ts": 1800000000.490117,
    }
