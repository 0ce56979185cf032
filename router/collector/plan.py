"""What a collector is to do. The library's arguments and the command's flags are these fields."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from sessions.session import Name, Reward
from sessions.training.orders import MAX_BATCH_GROUPS, MAX_GROUP_SIZE, Advantage, BatchRules, Filter

Count = Annotated[int, Field(ge=1)]


class Plan(BaseModel, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True):
    group_size: Annotated[Count, Field(le=MAX_GROUP_SIZE)] = 8
    """Rollouts of each prompt."""
    batch_groups: Annotated[Count, Field(le=MAX_BATCH_GROUPS)]
    """Groups in each of the trainer's batches."""
    queue: Name = "default"
    """The queue to fill. It takes one collector."""
    max_staleness: Annotated[int, Field(ge=0)] | None = None
    """The most versions by which a batch may lag. With no limit, the collector stays one batch ahead."""
    batches_per_version: Count = 1
    """How many batches the trainer takes between two pushes of weights."""
    spare_groups: Annotated[int, Field(ge=0)] = 0
    """Groups to run beyond the need, so that a batch waits less for replacements. They may go stale."""
    concurrency: Count = 512
    """The most rollouts at once, evals included. One whole group always fits."""
    rollout_timeout: Annotated[float, Field(gt=0)] = 3600
    """Seconds after which a rollout fails."""
    drop_zero_variance: bool | None = None
    """true or false: whether the trainer drops groups with equal rewards. Unless given, as in its latest batch."""
    mask_truncated: bool | None = None
    """true or false: whether the trainer leaves out truncated rollouts. Unless given, as in its latest batch."""
    max_reward: Reward = 1
    """The reward from which a rollout is solved."""
    retire_after: Count | None = None
    """Stop drawing a prompt once this many of its groups in a row were wholly solved."""
    epochs: Count | None = None
    """Passes over the prompts. With none given they repeat for ever."""
    shuffle: int | None = None
    """A seed with which to shuffle each epoch."""
    state: Path | None = None
    """A file that keeps the collector's place, so that it resumes there."""
    progress_interval: Annotated[float, Field(gt=0)] = 10
    """Seconds between lines of progress."""

    @property
    def filters(self) -> dict[str, Any]:
        return self.model_dump(include=set(Filter.model_fields), exclude_none=True)

    def rules(self, advantage: Advantage) -> dict[str, Any]:
        return BatchRules(groups=self.batch_groups, queue=self.queue, advantage=advantage, **self.filters).model_dump()
