"""What a trainer asks for, and the limits on it."""

from typing import Annotated, Literal

from pydantic import Field

from sessions.session import Name, Reward, Settings, Strict, Whole

MAX_GROUP_SIZE = 1024
MAX_BATCH_GROUPS = 16_384
MAX_EVAL_GROUPS = 100_000
MAX_WORLD_SIZE = 16_384
MAX_TIMEOUT = 3600

Advantage = Literal["standard", "centered"]


class GroupOrder(Settings):
    size: Annotated[Whole, Field(ge=1, le=MAX_GROUP_SIZE)]
    """How many sessions it has."""
    prompt_id: Name | None = None
    queue: Name = "default"
    """The queue that it waits in for a batch. A group of evaluation sessions is in none."""
    eval: Name | None = None
    """The eval that it joins, which makes its sessions evaluation sessions."""

    @property
    def settings(self) -> Settings:
        fields = {name: getattr(self, name) for name in Settings.model_fields}
        fields["evaluation"] = self.evaluation or self.eval is not None
        return Settings.model_construct(**fields)


class Filter(Strict):
    drop_zero_variance: bool = True
    """Drop a group whose rewards are all equal."""
    mask_truncated: bool = False
    """Leave out the samples of truncated rollouts. They still count in their group's baseline."""
    max_staleness: Annotated[Whole, Field(ge=0)] | None = None
    """Drop a group whose oldest token is more versions behind than this."""
    max_reward: Reward = 1
    """The reward from which a rollout is solved."""


class BatchRules(Filter):
    groups: Annotated[Whole, Field(ge=1, le=MAX_BATCH_GROUPS)]
    """How many usable groups it has."""
    queue: Name = "default"
    advantage: Advantage = "standard"


class BatchOrder(BatchRules):
    timeout: Annotated[float, Field(ge=0, le=MAX_TIMEOUT)] = 30
    """Seconds to wait for the groups."""

    @property
    def rules(self) -> BatchRules:
        return BatchRules(**self.model_dump(exclude={"timeout"}))


class EvalOrder(Strict):
    step: Annotated[Whole, Field(ge=0)]
    """The training step that its results belong to."""
    groups: Annotated[Whole, Field(ge=1, le=MAX_EVAL_GROUPS)]
    """How many groups it takes."""
    max_reward: Reward = 1
    """The reward from which a rollout is solved."""
