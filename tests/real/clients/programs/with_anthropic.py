from anthropic import Anthropic
from task import INSTRUCTIONS, QUESTION, SCHEMA, weather


def messages(base_url, stream):
    client = Anthropic(base_url=base_url, api_key="unused")
    history = [{"role": "user", "content": QUESTION}]
    tools = [{"name": "weather", "description": "The forecast.", "input_schema": SCHEMA}]
    body = {"model": "policy", "max_tokens": 1024, "system": INSTRUCTIONS, "messages": history, "tools": tools}
    while True:
        if stream:
            with client.messages.stream(**body) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**body)
        if message.stop_reason != "tool_use":
            return message.content[-1].text
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": weather(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def without_v1(base_url, stream):
    return messages(base_url.removesuffix("/v1"), stream)
