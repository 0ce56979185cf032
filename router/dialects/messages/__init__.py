"""Anthropic's Messages."""

from router.dialects.messages.answer import MessagesTranslation, anthropic_error
from router.dialects.messages.request import request_to_count
from router.dialects.protocol import Dialect

__all__ = ["MESSAGES", "request_to_count"]

MESSAGES = Dialect(MessagesTranslation, anthropic_error)
