"""How a turn is sampled. In training, whatever is allowed here can be replayed from the recorded sample."""

from typing import Annotated

from msgspec import Meta, Struct

from sessions.errors import Invalid
from sessions.session import MAX_TEMPERATURE, TOP_K_RULE, Settings

GREEDY_BELOW = 1e-6

Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Asked(Struct, kw_only=True):
    """What a request says of sampling. Each dialect's body extends this."""

    temperature: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[float, Meta(lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the engine is told."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    masks: bool = False
    capped: bool = False
    """`top_k` was not asked for: it is there because the engine reports masks only with one."""

    @property
    def replay_temperature(self) -> float:
        return 1.0 if self.temperature < GREEDY_BELOW else self.temperature


def resolve(settings: Settings, asked: Asked, *, mask_limit: int, grammar: bool = False) -> Sampling:
    temperature = _first(asked.temperature, settings.temperature, 1.0)
    top_p = _first(asked.top_p, settings.top_p, 1.0)
    top_k = _first(asked.top_k, settings.top_k, -1)
    if top_k != -1 and (top_k < 1 or top_k % 1):
        raise Invalid(f"top_k {TOP_K_RULE}, not {top_k:g}.", param="top_k")
    if not settings.evaluation:
        _check_training(settings.temperature, asked, top_k, mask_limit)
    cut = top_p < 1 or top_k != -1 or bool(asked.min_p) or temperature < GREEDY_BELOW or grammar
    masks = cut and not settings.evaluation
    capped = masks and top_k == -1
    return Sampling(
        temperature=temperature,
        top_p=top_p,
        # Half the limit leaves room for the ties at the cut-off that GPU samplers keep.
        top_k=max(mask_limit // 2, 1) if capped else int(top_k),
        min_p=asked.min_p or 0.0,
        frequency_penalty=asked.frequency_penalty or 0.0,
        presence_penalty=asked.presence_penalty or 0.0,
        repetition_penalty=asked.repetition_penalty or 1.0,
        logit_bias=asked.logit_bias if _biased(asked) else None,
        masks=masks,
        capped=capped,
    )


def _first(asked: float | None, registered: float | None, default: float) -> float:
    return asked if asked is not None else registered if registered is not None else default


def _biased(asked: Asked) -> bool:
    return asked.logit_bias is not None and any(asked.logit_bias.values())


def _check_training(registered: float | None, asked: Asked, top_k: float, mask_limit: int) -> None:
    if registered is not None and asked.temperature not in (None, registered):
        raise Invalid(
            f"temperature {asked.temperature} differs from this training session's temperature {registered}. "
            f"Leave temperature out, or send {registered}.",
            code="temperature_mismatch",
            param="temperature",
        )
    if top_k > mask_limit:
        raise Invalid(
            f"top_k {top_k:.0f} is above {mask_limit}, the largest sampling mask that the engines report. "
            "Lower it, or use -1.",
            param="top_k",
        )
    for name, used in (
        ("frequency_penalty", asked.frequency_penalty),
        ("presence_penalty", asked.presence_penalty),
        ("repetition_penalty", asked.repetition_penalty not in (None, 1)),
        ("logit_bias", _biased(asked)),
    ):
        if used:
            raise Invalid(
                f"A trainer cannot replay {name}. Leave it out, or use an evaluation session.",
                code="unreplayable_sampling",
                param=name,
            )
