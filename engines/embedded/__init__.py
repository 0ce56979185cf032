"""An engine inside this process, on torch and transformers. Only importing this package imports torch."""

from engines.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]
