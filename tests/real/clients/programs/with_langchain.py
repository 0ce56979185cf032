from functools import reduce
from operator import add

from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from task import INSTRUCTIONS, QUESTION, weather


def chat(base_url, stream):
    return _run(ChatOpenAI(model="policy", base_url=base_url, api_key="unused"), stream)


def responses(base_url, stream):
    return _run(ChatOpenAI(model="policy", base_url=base_url, api_key="unused", use_responses_api=True), stream)


def _run(model, stream):
    forecast = tool(weather)
    model = model.bind_tools([forecast])
    messages = [SystemMessage(INSTRUCTIONS), HumanMessage(QUESTION)]
    while True:
        message = reduce(add, model.stream(messages)) if stream else model.invoke(messages)
        if not message.tool_calls:
            return message.text
        messages += [message, *map(forecast.invoke, message.tool_calls)]
