"""Every refusal. A message names the cause and the mend; `code` is what programs match on."""


class Refusal(Exception):
    code = "error"

    def __init__(self, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.param = param


class Invalid(Refusal):
    """The input is wrong, and sending it again will not help."""

    code = "invalid_request"


class ContextOverflow(Invalid):
    code = "context_length_exceeded"

    def __init__(self, prompt_length: int, limit: int, context_length: int) -> None:
        # Agent frameworks recognise an overflow by its wording, and each looks for another of these phrases.
        super().__init__(
            f"prompt is too long: {prompt_length} tokens > {limit} maximum. The input exceeds the context window; "
            f"this model's maximum context length is {context_length} tokens (context_length_exceeded).",
            param="messages",
        )


class TooLarge(Invalid):
    code = "request_too_large"


class Unauthorized(Refusal):
    code = "invalid_api_key"


class Forbidden(Refusal):
    code = "forbidden"


class NotFound(Refusal):
    code = "not_found"


class Conflict(Refusal):
    code = "conflict"


class Unavailable(Refusal):
    """Nothing was changed, and the same request may succeed later."""

    code = "unavailable"


class Unusable(Exception):
    """A model, template or data folder that the router cannot start on. The message is one line for the operator."""
