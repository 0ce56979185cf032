"""Prompts: reading a file of them, naming them, and drawing them in an order that a later run can repeat."""

import codecs
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from router.client.errors import Invalid
from router.client.link import checked
from sessions.training.orders import GroupOrder

Prompt = Any
"""Whatever the agent takes. In a file it is a JSON object."""


def read_prompts(path: str | os.PathLike[str], check: Callable[[Prompt], object] | None = None) -> list[Prompt]:
    """All of a JSON Lines file, so that a bad line is found before any work starts. `check` raises ValueError."""
    try:
        lines = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
    prompts, named = [], dict[str, tuple[int, Prompt]]()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            prompt = _parse(line, check)
            first, other = named.setdefault(prompt_id(prompt), (number, prompt))
            if other != prompt:
                raise ValueError(f"line {first} has the same id.")
        except ValueError as error:
            raise Invalid(f"{path}, line {number}: {error}") from None
        prompts.append(prompt)
    if not prompts:
        raise Invalid(f"{path} holds no prompts.")
    return prompts


def _parse(line: bytes, check: Callable[[Prompt], object] | None) -> Prompt:
    try:
        prompt = msgspec.json.decode(line, type=dict[str, object])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{error}. Each line must be one JSON object, in UTF-8.") from None
    checked(GroupOrder, size=1, prompt_id=prompt_id(prompt))
    if check:
        check(prompt)
    return prompt


def prompt_id(prompt: Prompt) -> str:
    """Its `id`, or else a hash of what it holds."""
    if isinstance(prompt, Mapping) and prompt.get("id") is not None:
        return str(prompt["id"])
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(prompt, enc_hook=repr))


def in_epochs(prompts: Iterable[Prompt], epochs: int | None, shuffle: int | None) -> Iterator[Iterable[Prompt]]:
    """An iterator has one epoch, since it cannot be read again."""
    if isinstance(prompts, str | os.PathLike):
        raise Invalid("Give the prompts themselves; read_prompts(path) reads a file of them.", param="prompts")
    numbers = range(1) if isinstance(prompts, Iterator) else count() if epochs is None else range(epochs)
    if shuffle is None:
        return (prompts for _ in numbers)
    if not isinstance(prompts, Sequence):
        raise Invalid("Only a sequence of prompts, such as a list, can be shuffled.", param="shuffle")
    return (random.Random(f"{shuffle} {number}").sample(prompts, len(prompts)) for number in numbers)
