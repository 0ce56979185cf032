"""What every program is asked, and the tool that it has."""

INSTRUCTIONS = "Use the tool."
QUESTION = "Where is it warmest?"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "hours": {"type": "number"}},
    "required": ["city", "hours"],
}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}


def weather(city: str, hours: float) -> str:
    """The forecast.

    Args:
        city: Where.
        hours: How far ahead.
    """
    return f"{len(city) * 5} degrees in {city}"
