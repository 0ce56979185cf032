import json

from openai import OpenAI
from task import FUNCTION, INSTRUCTIONS, QUESTION, weather


def chat(base_url, stream):
    client = OpenAI(base_url=base_url, api_key="unused")
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    body = {"model": "policy", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    while True:
        if stream:
            with client.chat.completions.stream(**body) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**body).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump())
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses(base_url, stream):
    items = [{"role": "user", "content": QUESTION}]
    while results := _results(response := _respond(base_url, stream, input=items)):
        items += [*response.output, *results]
    return response.output_text


def previous_response(base_url, stream):
    response = _respond(base_url, stream, input=QUESTION)
    while results := _results(response):
        response = _respond(base_url, stream, input=results, previous_response_id=response.id)
    return response.output_text


def _respond(base_url, stream, **body):
    client = OpenAI(base_url=base_url, api_key="unused")
    body |= {"model": "policy", "instructions": INSTRUCTIONS, "tools": [{"type": "function", **FUNCTION}]}
    if not stream:
        return client.responses.create(**body)
    with client.responses.stream(**body) as events:
        return events.get_final_response()


def _results(response):
    return [
        {"type": "function_call_output", "call_id": item.call_id, "output": weather(**json.loads(item.arguments))}
        for item in response.output
        if item.type == "function_call"
    ]
