"""Strings that no request can contain, because they hold a secret that never leaves this process.

A control token is spelled as a mark from the template's source to the tokenizer. So whatever a request's text spells,
whole or in pieces, it is only ever text. Marks are ASCII without letters, so `tojson` and `upper` leave them alone.
"""

import re
import secrets

_SECRET = str(10**23 + secrets.randbelow(9 * 10**23))

CONTROL = re.compile(rf"<{_SECRET}:(\d+)>")
PLACE = re.compile(rf"{_SECRET}_(\d+)_")
WEDGE = f"{_SECRET}-"
"""Keeps two characters apart while the template renders, and is taken out afterwards."""


def control(token: int) -> str:
    return f"<{_SECRET}:{token}>"


def place(number: int) -> str:
    """Stands for a message's text, to find where the template puts it."""
    return f"{_SECRET}_{number}_"
