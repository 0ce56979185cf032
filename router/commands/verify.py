"""Recompute a session's or a batch's logprobs from a checkpoint. Exits with 1 if they differ from the recorded ones."""

from importlib.util import find_spec
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from router.client import Batch
from router.commands import terminal
from router.commands.answers import SessionDetail
from router.commands.gaps import Gaps, Plan
from router.commands.remote import Remote, talk
from router.commands.selection import Selection
from router.options import POSITIONAL
from sessions.errors import Unusable

_UNREPLAYABLE = {"frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"}


class Options(Selection):
    checkpoint: Annotated[str, POSITIONAL]
    """A model's folder, or its name on Hugging Face."""
    version: int | None = Field(None, ge=0)
    """The version whose weights the checkpoint holds. Without it, the tokens of every version must agree."""
    tolerance: float = Field(1e-3, ge=0)
    """The largest gap that passes."""
    device: str | None = None
    """A torch device. CUDA if there is one."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """`float32`, `bfloat16` or `float16`."""

    @model_validator(mode="after")
    def _something(self) -> Self:
        if not (self.session or self.batch):
            raise ValueError("give --session or --batch")
        return self


def run(options: Options) -> int:
    if not find_spec("torch"):
        raise Unusable("verify needs the extra `local`. Install it.")
    batch, plan = talk(options, _read)
    if not plan.count:
        raise Unusable(terminal.plain(" ".join(["There is nothing to check.", *plan.left_out()])))
    from router.commands.replay import read_model, replay

    model, gaps = read_model(options.checkpoint, options.device, options.dtype), Gaps(options.tolerance)
    with terminal.progress(plan.count, "tokens") as progress:
        for index, sample in enumerate(batch):
            for places, logprobs in replay(model, sample, plan.chosen(sample)):
                gaps.add(index, sample, places, logprobs)
                progress.update(len(places))
    terminal.write([*gaps.report(), *plan.left_out(), *gaps.verdict(plan.evaluations)])
    return 0 if gaps.passed else 1


async def _read(remote: Remote, options: Options) -> tuple[Batch, Plan]:
    path = await options.path(remote)
    assert path
    batch, plan = await remote.samples(path), Plan(options.version)
    for session_id in dict.fromkeys(info.session_id for info in batch.infos):
        settings = (await remote.session(session_id)).settings
        if adapter := settings["adapter"]:
            plan.obstacles[session_id] = f"sampled with the adapter {adapter}"
        elif settings["evaluation"]:
            plan.evaluations.add(session_id)
            turns = (await remote.get(f"/sessions/{session_id}", SessionDetail)).turns
            if used := sorted({name for turn in turns for name in turn.sampling} & _UNREPLAYABLE):
                plan.obstacles[session_id] = f"in an evaluation session that used {', '.join(used)}"
    for sample in batch:
        plan.add(sample)
    return batch, plan
