"""A trainer's whole sampling dictionary, sorted. Nothing that changes the distribution is dropped in silence."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from router.client.errors import Invalid
from sessions.messages import JsonObject

SamplingParams = Mapping[str, Any]

_OF_SESSION = ("temperature", "top_p", "top_k")
_LENGTHS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
_STOPS = {"stop": ("stop", "stop_strings"), "stop_token_ids": ("stop_token_ids", "eos_token_id")}
_OFF_AT_ONE = {"repetition_penalty", "typical_p", "length_penalty", "num_beams", "best_of"}
_OFF_AT_ZERO = {
    *("min_p", "frequency_penalty", "presence_penalty", "logit_bias", "min_tokens", "min_new_tokens", "min_length"),
    *("ignore_eos", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "bad_words", "use_beam_search"),
}
_WITHOUT_EFFECT = {
    *("n", "num_return_sequences", "logprobs", "top_logprobs", "prompt_logprobs", "return_logprob", "output_kind"),
    *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim", "include_stop_str_in_output"),
    *("detokenize", "stream", "stream_interval", "use_cache", "cache_implementation", "pad_token_id", "bos_token_id"),
    *("seed", "sampling_seed"),
}


class Sorted(NamedTuple):
    settings: JsonObject
    """What creation accepts."""
    limits: JsonObject
    """Where a reply ends, which each model call has to say."""

    def whole(self) -> JsonObject:
        """A sampling dictionary again, with one name for each thing."""
        return self.settings | self.limits


def sort_sampling(sampling: SamplingParams | None) -> Sorted:
    """Takes the names of OpenAI, SGLang, vLLM and transformers. Any other may be a misspelt one, so it is refused."""
    given = {name: value for name, value in (sampling or {}).items() if value is not None}
    settings = {name: given.pop(name) for name in _OF_SESSION if name in given}
    if settings.get("top_k") == 0:
        settings["top_k"] = -1
    if not given.pop("do_sample", True):
        settings["temperature"] = 0.0
    limits: dict[str, Any] = {}
    if lengths := [given.pop(name) for name in _LENGTHS if name in given]:
        limits["max_tokens"] = lengths[-1]
    for field, names in _STOPS.items():
        if stops := [stop for name in names for stop in _several(given.pop(name, ()))]:
            limits[field] = list(dict.fromkeys(stops))
    if lost := [name for name, value in given.items() if not _harmless(name, value)]:
        raise Invalid(
            f"A session cannot register {', '.join(lost)}, so its replies would not be sampled as asked. "
            "Leave that out of the dictionary, and have the agent send it with each model call if it is needed.",
            param=lost[0],
        )
    return Sorted(settings, limits)


def _several(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _harmless(name: str, value: object) -> bool:
    return name in _WITHOUT_EFFECT or (name in _OFF_AT_ONE and value == 1) or (name in _OFF_AT_ZERO and not value)
