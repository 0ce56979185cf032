"""An SGLang server as an engine, through its native HTTP API."""

from engines.sglang.engine import SGLangEngine

__all__ = ["SGLangEngine"]
