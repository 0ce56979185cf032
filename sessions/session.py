"""A session is one rollout: the settings it was created with, and how it ended. An outage never becomes a reward."""

import secrets
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sessions.freeform import flaw
from sessions.messages import JsonObject

ID_PREFIX = "rrs_"
MAX_REWARD = 1e30
MAX_TEMPERATURE = 1000
TOP_K_RULE = "must be -1 (no limit) or a whole number from 1 up"

State = Literal["open", "finished", "failed"]
LastCall = Literal["answered", "overflow", "error"]


def new_session_id() -> str:
    return ID_PREFIX + secrets.token_hex(16)


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _top_k(value: int) -> int:
    if value == 0:
        raise ValueError(TOP_K_RULE)
    return value


def _storable(value: JsonObject) -> JsonObject:
    if found := flaw(value):
        raise ValueError(found)
    return value


Whole = Annotated[int, Field(lt=2**31), BeforeValidator(_whole)]
Freeform = Annotated[JsonObject, AfterValidator(_storable)]
Reward = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)]
Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")]


class Strict(BaseModel):
    """A trainer's input: nothing is coerced, and an unknown field is more likely a typing mistake than harmless."""

    model_config = ConfigDict(
        strict=True, extra="forbid", allow_inf_nan=False, frozen=True, use_attribute_docstrings=True
    )


class Settings(Strict):
    evaluation: bool = False
    """An evaluation session takes any sampling, and records no masks."""
    temperature: Annotated[float, Field(ge=0, le=MAX_TEMPERATURE)] | None = None
    """The default for its turns. A training session refuses any other."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[Whole, Field(ge=-1), AfterValidator(_top_k)] | None = None
    max_seq_len: Annotated[Whole, Field(ge=2)] | None = None
    """The most tokens in one sample, if fewer than the engines' context."""
    chat_template_kwargs: Freeform | None = None
    earlier_reasoning: Literal["keep", "template"] = "keep"
    """Keep all reasoning in context, or strip it where the chat template does and branch there."""
    adapter: Name | None = None
    """The LoRA adapter that samples its turns."""
    metadata: Freeform | None = None


class Outcome(Strict):
    reward: Reward | None = None
    components: dict[Name, Reward] | None = None
    """Named parts of the reward, for metrics."""
    metadata: Freeform | None = None
    """Merged over the session's metadata."""
    error: Annotated[str, Field(min_length=1)] | None = None
    """Why the rollout failed. It takes the place of a reward."""
    all_calls_answered: bool = False
    """The harness knows that no model call failed, so an interruption of the router lost nothing."""

    @model_validator(mode="after")
    def _reward_or_error(self) -> Self:
        if (self.reward is None) == (self.error is None):
            raise ValueError("give either a reward or an error")
        return self


@dataclass(slots=True, kw_only=True)
class Session:
    key: int
    id: str
    settings: Settings
    created_at: float
    state: State = "open"
    turn_count: int = 0
    last_call: LastCall | None = None
    outcome: Outcome | None = None
    failure: str | None = None
    finished_at: float | None = None
    group_id: str | None = None
    prompt_id: str | None = None

    @property
    def reward(self) -> float | None:
        return self.outcome.reward if self.outcome and self.state == "finished" else None

    @property
    def metadata(self) -> JsonObject:
        return {**(self.settings.metadata or {}), **((self.outcome and self.outcome.metadata) or {})}


def failure_of(session: Session, outcome: Outcome) -> str | None:
    """Why a session that ends with this outcome must not be trained on, if so."""
    if outcome.error is not None:
        return outcome.error
    if session.last_call == "error":
        return "its last model call ended in an outage"
    if session.turn_count == 0:
        return "no model call was answered"
    return None
