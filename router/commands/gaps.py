"""Which recorded logprobs a checkpoint can be held to, and how far off it is. What proves nothing never counts."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from router.client import Sample
from router.commands.terminal import counted
from router.logs import short_id

Flags = NDArray[np.bool_]

_ALONE = "with a mask of one token, as in greedy sampling, whose logprob is 0 under any weights"


@dataclass(slots=True)
class Plan:
    version: int | None
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why a session cannot be replayed, by its ID."""
    evaluations: set[str] = field(default_factory=set)
    count: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    def add(self, sample: Sample) -> None:
        chosen, skipped = self._sift(sample)
        self.count += int(chosen.sum())
        self.skipped += skipped

    def chosen(self, sample: Sample) -> Flags:
        return self._sift(sample)[0]

    def left_out(self) -> Iterator[str]:
        if not self.count and not self.skipped:
            yield "No token has been sampled."
        for reason, count in self.skipped.items():
            yield f"Not checked: {counted(count, 'token')} {reason}."

    def _sift(self, sample: Sample) -> tuple[Flags, Counter[str]]:
        chosen, skipped = sample.loss_mask == 1, Counter[str]()
        for reason, flags in self._reasons(sample):
            skipped[reason] = int((chosen & flags).sum())
            chosen = chosen & ~flags
        return chosen, skipped

    def _reasons(self, sample: Sample) -> Iterator[tuple[str, Flags]]:
        if obstacle := self.obstacles.get(sample.info.session_id):
            yield obstacle, np.ones(len(sample), bool)
        if self.version is not None:
            for version in sorted(set(sample.versions.tolist()) - {self.version}):
                yield f"of version {version}", sample.versions == version
        yield _ALONE, sample.mask_sizes == 1


@dataclass(slots=True)
class _Gap:
    count: int = 0
    total: float = 0
    largest: float = -1
    session_id: str = ""
    where: str = ""


@dataclass(slots=True)
class Gaps:
    tolerance: float
    by_version: dict[int, _Gap] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not self._above()

    def add(self, index: int, sample: Sample, places: NDArray[np.intp], logprobs: NDArray[np.float32]) -> None:
        # NaN would compare as no greater than any tolerance.
        gaps = np.nan_to_num(np.abs(logprobs - sample.logprobs[places]), nan=np.inf, posinf=np.inf)
        for version in set(sample.versions[places].tolist()):
            own = np.flatnonzero(sample.versions[places] == version)
            gap, worst = self.by_version.setdefault(version, _Gap()), own[gaps[own].argmax()]
            gap.count += len(own)
            gap.total += float(gaps[own].sum())
            if gaps[worst] > gap.largest:
                place, gap.largest, gap.session_id = places[worst], float(gaps[worst]), sample.info.session_id
                gap.where = (
                    f"sample {index} (session {short_id(gap.session_id)}), position {place}, token "
                    f"{sample.tokens[place]}: recorded {sample.logprobs[place]:.6f}, recomputed {logprobs[worst]:.6f}"
                )

    def report(self) -> Iterator[str]:
        for version, gap in sorted(self.by_version.items()):
            figures = f"max gap {gap.largest:.2e}, mean gap {gap.total / gap.count:.2e}"
            yield f"Version {version}: {counted(gap.count, 'token')}, {figures}"
            yield f"  Worst: {gap.where}"

    def verdict(self, evaluations: Container[str]) -> Iterator[str]:
        if not (above := self._above()):
            yield f"PASSED: no gap is above {self.tolerance:g}."
            return
        yield f"FAILED: the gap is above {self.tolerance:g} for version {', '.join(map(str, above))}."
        if len(self.by_version) > 1:
            yield "A checkpoint is right for only one version. Name it with --version."
        if any(self.by_version[version].session_id in evaluations for version in above):
            yield "An evaluation session records no masks, so a reply that a grammar constrained cannot agree."

    def _above(self) -> list[int]:
        return sorted(version for version, gap in self.by_version.items() if gap.largest > self.tolerance)
