"""Strings that no request can contain, because they hold a secret that never leaves this process.

A control token is spelled as a mark from the template's source to the tokenizer. So whatever a request's text spells,
whole or in pieces, it is only ever text. Marks are made of what `tojson`, `upper` and HTML escaping leave alone.
"""

import re
import secrets

_SECRET = str(10**23 + secrets.randbelow(9 * 10**23))

CONTROL = re.compile(rf"\({_SECRET}:(\d+)\)")
PLACE = re.compile(rf"{_SECRET}_(\d+)_")
STRAY = re.compile(rf"{_SECRET}(?:(?<!\({_SECRET})|(?!:\d+\)))[\d_]*")
"""The secret outside a whole control mark. It must reach neither the model nor a client."""
WEDGE = f"{_SECRET}-"
"""Keeps two characters apart while the template renders, and is taken out afterwards."""


def control(token: int) -> str:
    return f"({_SECRET}:{token})"


def place(number: int) -> str:
    """Stands for a message's text, to find where the template puts it."""
    return f"{_SECRET}_{number}_"
