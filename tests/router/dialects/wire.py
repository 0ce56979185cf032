"""Each dialect as a client speaks it. Every answer is checked against the SDK's own type, strictly."""

import json
from functools import cache
from typing import NamedTuple

import anthropic
import openai
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from anthropic.types import Message as AnthropicMessage
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.harness import SSL, ok, refused

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}

adapter = cache(TypeAdapter)


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def thought(reasoning, rest=""):
    return f"<think>\n{reasoning}\n</think>\n\n{rest}"


def sdk(module, base_url):
    kind = {openai: openai.AsyncOpenAI, anthropic: anthropic.AsyncAnthropic}[module]
    http = module.DefaultAsyncHttpxClient(verify=SSL, trust_env=False)
    return kind(base_url=base_url, api_key="unused", max_retries=0, http_client=http)


def valid(kind, data):
    adapter(kind).validate_json(json.dumps(data), strict=True)
    return data


def events_of(response):
    """An event that has a name is named for its type."""
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), response.text
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        events.append(fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"]))
        assert fields["data"] == "[DONE]" or fields.get("event") == events[-1].get("type")
    return events


def last_prompt(fake):
    return fake.tokenizer.decode(fake.requests[-1]["input_ids"], skip_special_tokens=False)


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list
    """The ID, name and parsed arguments of each."""


class Wire:
    async def post(self, session, history, **body):
        body = {"model": "any", self.history_field: history, **body}
        return await session.router.http.post(f"{session.path}/v1/{self.route}", json=body)

    async def whole(self, session, history, **body):
        return valid(self.whole_type, ok(await self.post(session, history, **body)))

    async def events(self, session, history, **body):
        return self.checked(events_of(await self.post(session, history, stream=True, **body)))

    async def answer(self, session, history, stream, **body):
        """What a client adds to its history."""
        if stream:
            return self.gather(await self.events(session, history, **body))
        return self.echo(await self.whole(session, history, **body))

    def refusal(self, response, status=400):
        return refused(response, status)["message"]


class Chat(Wire):
    route, history_field, limit_field, whole_type = "chat/completions", "messages", "max_tokens", ChatCompletion
    tools = ({"type": "function", "function": FUNCTION},)

    def checked(self, events):
        assert events[-1] == "[DONE]"
        return [valid(ChatCompletionChunk, chunk) for chunk in events[:-1]]

    def echo(self, completion):
        return [completion["choices"][0]["message"]]

    def gather(self, chunks, index=0):
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        texts = {key: "".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content")}
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        assert [call["index"] for call in calls] == list(range(len(calls)))
        return [{"role": deltas[0]["role"], **texts, "tool_calls": calls}]

    def said(self, echo):
        [message] = echo
        calls = [
            (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in message.get("tool_calls", ())
        ]
        return Said(message.get("reasoning_content", ""), message["content"] or "", calls)

    def results(self, texts):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in texts.items()]

    def is_heartbeat(self, chunk):
        return [(choice["delta"], choice["finish_reason"]) for choice in chunk["choices"]] == [({}, None)]


class Responses(Wire):
    route, history_field, limit_field, whole_type = "responses", "input", "max_output_tokens", Response
    tools = ({"type": "function", **FUNCTION},)

    def checked(self, events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        return [valid(ResponseStreamEvent, event) for event in events]

    def echo(self, response):
        return response["output"]

    def gather(self, events):
        """The finished items, each of which must be the sum of its deltas."""
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        for index, item in enumerate(items):
            deltas = [event for event in events if "delta" in event and event["output_index"] == index]
            assert all(delta["item_id"] == item["id"] for delta in deltas)
            assert "".join(delta["delta"] for delta in deltas) == (item.get("arguments") or item["content"][0]["text"])
        assert items == events[-1]["response"]["output"]
        return items

    def said(self, echo):
        def text(kind):
            return "".join(item["content"][0]["text"] for item in echo if item["type"] == kind)

        calls = [(item["call_id"], item["name"], json.loads(item["arguments"])) for item in echo if "call_id" in item]
        return Said(text("reasoning"), text("message"), calls)

    def results(self, texts):
        return [{"type": "function_call_output", "call_id": id, "output": text} for id, text in texts.items()]

    def is_heartbeat(self, event):
        return event["type"] == "response.in_progress"


class Messages(Wire):
    route, history_field, limit_field, whole_type = "messages", "messages", "max_tokens", AnthropicMessage
    tools = ({"name": "weather", "description": "The forecast.", "input_schema": SCHEMA},)

    def checked(self, events):
        return [event if event == {"type": "ping"} else valid(RawMessageStreamEvent, event) for event in events]

    def echo(self, message):
        return [{"role": message["role"], "content": message["content"]}]

    def gather(self, events):
        blocks = []
        for event in events:
            if event["type"] == "content_block_start":
                blocks.append(dict(event["content_block"]))
            elif event["type"] == "content_block_delta":
                assert event["index"] == len(blocks) - 1
                [(field, text)] = [pair for pair in event["delta"].items() if pair[0] != "type"]
                blocks[-1][field] = blocks[-1].get(field, "") + text
            elif event["type"] == "content_block_stop" and "partial_json" in blocks[-1]:
                blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
        return [{"role": "assistant", "content": blocks}]

    def said(self, echo):
        blocks = echo[0]["content"]
        reasoning, text = ("".join(block.get(field, "") for block in blocks) for field in ("thinking", "text"))
        return Said(reasoning, text, [(each["id"], each["name"], each["input"]) for each in blocks if "input" in each])

    def results(self, texts):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in texts.items()]
        return [{"role": "user", "content": blocks}]

    def is_heartbeat(self, event):
        return event["type"] == "ping"

    def refusal(self, response, status=400):
        assert response.status_code == status, response.text
        return valid(ErrorResponse, response.json())["error"]["message"]


CHAT, RESPONSES, MESSAGES = WIRES = Chat(), Responses(), Messages()
