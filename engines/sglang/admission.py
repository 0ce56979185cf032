"""Whether a server gives exact samples for the model. Each refusal names its cause and the mend."""

import asyncio
from collections.abc import Iterator

import msgspec
from tokenizers import Tokenizer

from engines.errors import Misfit, Unreachable
from engines.protocol import Limits
from engines.sglang import columns, wire
from engines.sglang.control import Control

_OVERRIDDEN = {"max_new_tokens", "temperature", "top_p", "top_k", "min_p", "stream_interval"}
_OVERRIDDEN |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
_IDS_AT_ONCE = 256


class ServerInfo(msgspec.Struct):
    max_req_input_len: int
    sampling_mask_max_tokens: int = 4096
    incremental_streaming_output: bool = False
    startup_time: msgspec.Raw = msgspec.Raw()
    """How long each stage of this start took, to the nanosecond. No two starts agree."""
    allow_auto_truncate: bool = False
    enable_deterministic_inference: bool = False
    skip_tokenizer_init: bool = False
    preferred_sampling_params: dict[str, msgspec.Raw] | None = None
    speculative_accept_threshold_single: float = 1.0
    speculative_accept_threshold_acc: float = 1.0
    enable_watermark: bool = False
    dllm_algorithm: str | None = None
    disaggregation_mode: str = "null"
    enable_return_routed_experts: bool = False
    enable_return_indexer_topk: bool = False

    @property
    def limits(self) -> Limits:
        # For a context of C this bound is C - 6 and exclusive, and output stops at a total of C - 2.
        return Limits(self.max_req_input_len + 4, self.max_req_input_len - 1, self.sampling_mask_max_tokens)


class _Texts(msgspec.Struct):
    text: list[str]


def check_settings(name: str, info: ServerInfo, model: wire.Model) -> None:
    if objections := list(_objections(info, model)):
        raise Misfit(f"Engine {name} cannot give exact samples: {'; '.join(objections)}")


def _objections(info: ServerInfo, model: wire.Model) -> Iterator[str]:
    harms = {
        "--allow-auto-truncate cuts prompts silently": info.allow_auto_truncate,
        "--enable-deterministic-inference gives a group's rollouts one seed": info.enable_deterministic_inference,
        "--skip-tokenizer-init hides its vocabulary and disables stop strings": info.skip_tokenizer_init,
        "--enable-watermark changes how tokens are drawn": info.enable_watermark,
        "--dllm-algorithm does not draw tokens from left to right": info.dllm_algorithm is not None,
        "--disaggregation-mode makes it serve only half of a request": info.disaggregation_mode != "null",
        "a --speculative-accept-threshold below 1 accepts tokens that the model did not draw": (
            min(info.speculative_accept_threshold_single, info.speculative_accept_threshold_acc) < 1
        ),
    }
    yield from (f"{harm}, so start it without" for harm, present in harms.items() if present)
    if imposed := sorted(set(info.preferred_sampling_params or ()) - _OVERRIDDEN):
        yield f"--preferred-sampling-params imposes {', '.join(imposed)} on every request, so start it without"
    if model.experts and not info.enable_return_routed_experts:
        yield "routed experts are recorded, so start it with --enable-return-routed-experts"
    if model.indexer and not info.enable_return_indexer_topk:
        yield "the indexer's top-k is recorded, so start it with --enable-return-indexer-topk"


async def check_vocabulary(control: Control, tokenizer: Tokenizer, vocab_size: int) -> None:
    """Compare what every ID means. How the server would split a text is of no account: it only ever gets IDs."""
    ids = range(min(vocab_size, tokenizer.get_vocab_size()))
    runs = [list(ids[start : start + _IDS_AT_ONCE]) for start in ids[::_IDS_AT_ONCE]]
    theirs = await control.read(_Texts, "/detokenize", {"tokens": runs, "skip_special_tokens": False}, timeout=60)
    ours = await asyncio.to_thread(tokenizer.decode_batch, runs, skip_special_tokens=False)
    for index, run in enumerate(runs):
        # transformers may tidy the spaces around punctuation.
        if index >= len(theirs.text) or theirs.text[index].replace(" ", "") != ours[index].replace(" ", ""):
            raise Misfit(
                f"Engine {control.url} has another tokenizer: its vocabulary differs from the model's "
                f"among IDs {run[0]} to {run[-1]}. Give the router and the engine the same model"
            )


async def check_sampling(control: Control, tokenizer: Tokenizer, model: wire.Model) -> None:
    """Draw one token, and get both kinds of logprob for the same two IDs."""
    prompt = [token for token in tokenizer.encode("Once upon a").ids if token < model.vocab_size] or [0]
    # The server checks the IDs of a bias against its model, whereas a prompt ID that is too large would kill it.
    sampling = {"max_new_tokens": 1, "temperature": 0.5, "top_k": 2, "top_p": 1, "min_p": 0}
    body = {
        "input_ids": prompt,
        "sampling_params": {**sampling, "logit_bias": {str(model.vocab_size - 1): 0}},
        "return_logprob": True,
        "top_logprobs_num": 2,
        "return_sampling_mask": True,
        "sampling_logprobs_mode": "support",
        "return_routed_experts": model.experts is not None,
        "return_indexer_topk": model.indexer is not None,
    }
    response = await control.send("/generate", body, timeout=60)
    if response.status_code == 503:
        raise Unreachable(f"Engine {control.url} has no room for its check: {wire.complaint(response.content)}")
    try:
        if response.status_code != 200:
            raise ValueError(f"it refused a draw with a sampling mask: {wire.complaint(response.content)}")
        _judge(wire.decode_event(response.content).meta_info, len(prompt), model)
    except ValueError as error:
        raise Misfit(f"Engine {control.url} cannot give exact samples: {error}") from error


def _judge(meta: wire.Meta | None, prompt_length: int, model: wire.Model) -> None:
    over_mask = msgspec.json.decode(meta.output_token_sampling_logprobs, type=list[list[float]]) if meta else []
    if meta is None or not over_mask or len(over_mask[0]) < 2:
        raise ValueError("it returns no sampling masks. Use SGLang 0.5.23 or later")
    (_, first), (_, second) = columns.top_logprobs(bytes(meta.output_top_logprobs), 1, model.vocab_size)[0]
    best, next_best = sorted(over_mask[0], reverse=True)[:2]
    if abs(abs(first - second) - (best - next_best)) > 0.01 + 0.1 * (best - next_best):
        raise ValueError("its logprobs leave out the temperature. Start it without SGLANG_RETURN_ORIGINAL_LOGPROB")
    if model.experts:
        columns.captured("routed experts", meta.routed_experts, prompt_length, model.experts)
    if model.indexer:
        columns.captured("indexer's top-k", meta.indexer_topk, prompt_length, model.indexer)
