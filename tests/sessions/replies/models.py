"""One real template for each built-in format, and the few moves that every test makes with it."""

import json
from dataclasses import dataclass

import numpy as np

from sessions.messages import Demands, Frame, Message, Tool, ToolCall
from sessions.prompts.checkpoint import Checkpoint
from sessions.prompts.renderer import Renderer
from sessions.prompts.vocabulary import Vocabulary
from sessions.replies.evidence import written
from sessions.replies.formats import ReplyFormat
from sessions.replies.grammar import reply_grammar
from sessions.replies.reader import ReplyReader

FORMAT_OF = {
    "cohere2": "cohere2",
    "deepseekv3": "deepseek-v3",
    "deepseekv3_v5": "deepseek-v3.1",
    "deepseekv4_1_flash": "deepseek-v4.1",
    "gemma4_v5": "gemma4",
    "glm4_7": "glm",
    "glm4moe": "glm",
    "gptoss": "gpt-oss",
    "inkling": "inkling",
    "lfm2_2_5_v4": "lfm2",
    "llama3_1": "llama3",
    "minicpm5": "minicpm5",
    "mistral_7b_v0_3": "mistral-nemo",
    "mistral_medium_3_5_v2": "mistral",
    "muse_spark": "muse",
    "qwen3": "hermes",
    "qwen3_5_think": "qwen3-coder",
    "smollm2": "hermes",
}

SEARCH = Tool(
    "search",
    "Searches.",
    {
        "type": "object",
        "properties": {
            "exact": {"type": "boolean"},
            "limit": {"$ref": "#/$defs/Limit"},
            "order": {"enum": ["new", "7"]},
            "query": {"type": "string"},
            "sizes": {"type": "array", "items": {"$ref": "#/$defs/Limit"}},
            "zone": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        },
        "required": ["query"],
        "additionalProperties": False,
        "$defs": {"Limit": {"type": "integer", "minimum": 0, "maximum": 99}},
    },
)
CLOCK = Tool("clock", "Tells the time.")
TOOLS = Frame((SEARCH, CLOCK))
AUTO = Demands()
QUESTION = Message("user", "Well?")


def call(name, **arguments):
    return ToolCall("a1b2c3d4e", name, json.dumps(arguments, ensure_ascii=False))


def calling(*calls, content="", reasoning=""):
    return Message("assistant", content, reasoning, calls)


def calls_of(message):
    return [(each.name, json.loads(each.arguments)) for each in message.tool_calls]


@dataclass
class Model:
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    renderer: Renderer
    format: ReplyFormat

    @property
    def parallel(self):
        return self.format.notation.calls.separator is not None

    def tokens(self, text):
        return np.array(self.vocabulary.tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def prompt(self, frame=TOOLS):
        return self.renderer.opening(frame, [QUESTION])

    def sampled(self, reply, frame=TOOLS):
        """The end of a prompt, and the tokens that the template writes after it for `reply`."""
        prompt, text, stop_token = written(self.renderer, frame, reply)
        if "<think>" not in prompt and text.startswith("</think>"):  # The generation prompt would have opened it.
            prompt += "<think>"
        stop = self.tokens(stop_token) if stop_token else self.renderer.stop_tokens[:1]
        return self.tokens(prompt), np.concatenate([self.tokens(text), stop], dtype=np.int32)

    def reader(self, prompt=None, *, frame=TOOLS, demands=AUTO, stop=()):
        prompt = self.prompt(frame) if prompt is None else prompt
        stops = {"stop": stop, "stop_tokens": self.renderer.stop_tokens}
        return ReplyReader(self.format, self.vocabulary, frame=frame, demands=demands, prompt=prompt, **stops)

    def read(self, reply, prompt=None, **options):
        reader = self.reader(prompt, **options)
        reader.feed(self.tokens(reply) if isinstance(reply, str) else reply)
        reader.finish()
        return reader.message

    def grammar(self, demands, prompt=None, frame=TOOLS):
        prompt = self.prompt(frame) if prompt is None else prompt
        return reply_grammar(self.format, self.vocabulary, frame=frame, demands=demands, prompt=prompt)
