"""JSON whose shape is the user's own is checked once, so that storing, comparing and rendering it cannot fail."""

import math

MAX_DEPTH = 64


def flaw(value: object, depth: int = 1) -> str | None:
    """What keeps a parsed JSON value from being taken, in words that follow its name."""
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} levels deep"
        for child in value.values() if isinstance(value, dict) else value:
            if not isinstance(child, str) and (found := flaw(child, depth + 1)):
                return found
    elif isinstance(value, float) and not math.isfinite(value):
        return "holds a number that is not finite"
    return None
