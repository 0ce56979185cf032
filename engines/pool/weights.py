"""What is to be stored of the fleet's weights, and what an update reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Weights:
    """All that another process, or a later run, needs in order to carry on."""

    version: int = 0
    model_path: str | None = None
    """The checkpoint of this very version, if there is one."""
    paused: bool = False
    held: dict[str, str | None] | None = None
    """Once a pause is complete: the engines that it stopped, each with the mark of its run.

    With no pause: those that a catch-up may have left stopped.
    """

    def supersede(self, *, labelled: bool) -> bool:
        """A checkpoint replaces the launch weights even if it was pushed as version 0, which is their number too."""
        return not labelled and self.model_path is not None


@dataclass(frozen=True, slots=True)
class Update:
    done: list[str] = field(default_factory=list)
    """The IDs of the engines that did as told."""
    failed: dict[str, str] = field(default_factory=dict)
    """For each of the others, why not."""
