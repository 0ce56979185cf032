"""The API dialects. Each translates to the one internal request, and from the one stream of steps."""
