import json

import litellm
from task import FUNCTION, INSTRUCTIONS, QUESTION, weather


def chat(base_url, stream):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": FUNCTION}]
    while True:
        response = litellm.completion(
            model="openai/policy", api_base=base_url, api_key="unused", messages=messages, tools=tools, stream=stream
        )
        message = (litellm.stream_chunk_builder(list(response)) if stream else response).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
