"""OpenAI's Responses."""

from router.dialects.protocol import Dialect
from router.dialects.responses.answer import ResponsesTranslation
from router.problems import openai_error
from sessions.errors import ContextOverflow

# Codex knows an overflow only as `response.failed`.
RESPONSES = Dialect(ResponsesTranslation, openai_error, failed_streams=frozenset({ContextOverflow.code}))
