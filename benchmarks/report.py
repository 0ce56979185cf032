"""Markdown tables. A figure is the median of the rounds, with the lowest and highest in brackets."""

import sys
from collections.abc import Iterable, Sequence
from statistics import median


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Sequence[float], unit: str = "") -> str:
    middle = number(median(values)) + unit
    return middle if len(values) == 1 else f"{middle} ({number(min(values))} to {number(max(values))})"


def ratios(above: Iterable[float], below: Iterable[float]) -> list[float]:
    """Round by round, so that a slow spell of the machine falls on both."""
    return [a / b for a, b in zip(above, below, strict=True)]


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def table(title: str, head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        lines = ["| " + " | ".join(row) + " |" for row in (head, ["---"] * len(head), *rows)]
        print(f"### {title}\n", *lines, "", sep="\n", flush=True)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
