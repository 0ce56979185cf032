"""Runs an example of docs/agents.md, with the names that it leaves to its reader."""

import ast
import inspect

from task import FUNCTION, INSTRUCTIONS, QUESTION, weather


async def example(base_url, code):
    messages = [{"role": "user", "content": QUESTION}]
    names = {"base_url": base_url, "messages": messages, "items": messages, "weather": weather, "function": FUNCTION}
    names |= {"instructions": INSTRUCTIONS, "question": QUESTION, "task": QUESTION}
    awaited = eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(awaited):
        await awaited
