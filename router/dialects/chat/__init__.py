"""OpenAI's Chat Completions."""

from router.dialects.chat.answer import ChatTranslation
from router.dialects.protocol import Dialect
from router.problems import openai_error

CHAT = Dialect(ChatTranslation, openai_error)
