"""Short ways to write conversations, and to hand them to transformers, which is the oracle of these tests."""

import json

import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template

from sessions.messages import Frame, Message, Tool, ToolCall
from tests.families import family_of, template_of

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = Frame((Tool("weather", "Tells the weather.", SCHEMA), Tool("clock", "Tells the time.", SCHEMA)))

READS_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
READS_TEXT_ARGUMENTS = ("deepseekv3", "deepseekv3_v2", "deepseekv3_v4", "deepseekv3_v5", "deepseekv3_v6")


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def assistant(text, reasoning=""):
    return Message("assistant", text, reasoning)


def call(city, call_id="call00001", name="weather", reasoning=""):
    return Message("assistant", "", reasoning, (ToolCall(call_id, name, json.dumps({"city": city})),))


def calls(*messages):
    return Message("assistant", tool_calls=tuple(message.tool_calls[0] for message in messages))


def result(text, call_id="call00001", name="weather"):
    return Message("tool", text, tool_call_id=call_id, name=name)


def reference(renderer, text):
    return renderer.vocabulary.tokenizer.encode(text, add_special_tokens=False).ids


def continued(renderer, history, sampled_text, messages, frame=TOOLS):
    """The text that the renderer appends to a reply that was sampled as `sampled_text`."""
    tokens = renderer.continuation(frame, history, np.array(reference(renderer, sampled_text), np.int32), messages)
    return renderer.vocabulary.tokenizer.decode(tokens.tolist(), skip_special_tokens=False)


def openai_tools(frame):
    functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in frame.tools]
    return [{"type": "function", "function": function} for function in functions] or None


def openai_message(message, name=""):
    content = [{"type": "text", "text": message.content}] if name in READS_PARTS else message.content
    parse = str if name in READS_TEXT_ARGUMENTS else json.loads
    optional = {
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
        "tool_calls": [
            {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": parse(each.arguments)}}
            for each in message.tool_calls
        ],
    }
    return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}


def transformers_render(name, frame, messages):
    family = family_of(name)
    tokens = {"eos_token": family.eos[0]} | ({"bos_token": family.bos} if family.bos else {})
    [text], _ = render_jinja_template(
        [[openai_message(message, name) for message in messages]],
        tools=openai_tools(frame),
        chat_template=template_of(name),
        add_generation_prompt=True,
        **tokens,
        **frame.template_kwargs,
    )
    return text
