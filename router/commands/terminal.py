"""Writing for a person. Whatever a terminal would act on, or would not show, is written as an escape such as \\x1b."""

import os
import re
import sys
from collections.abc import Iterable
from typing import Never

from tqdm import tqdm

_BEYOND_PLAIN_ASCII = re.compile(r"[^ -~]")


def plain(text: str) -> str:
    """One line."""
    return text if text.isprintable() else _BEYOND_PLAIN_ASCII.sub(_visible, text)


def _visible(found: re.Match[str]) -> str:
    return found[0] if found[0].isprintable() else found[0].encode("unicode_escape").decode()


def write(lines: Iterable[str]) -> None:
    try:
        sys.stdout.writelines(plain(line) + "\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python would otherwise fail to flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def progress(total: int, unit: str) -> "tqdm[Never]":
    """On stderr, if that is a terminal."""
    return tqdm(total=total, unit=f" {unit}", leave=False, disable=None)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
