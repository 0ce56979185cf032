"""Tokens in, tokens out: SGLang, the embedded engine, and the pool over them. Knows no messages."""
