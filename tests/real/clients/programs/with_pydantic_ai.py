from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from task import INSTRUCTIONS, QUESTION, weather


async def responses(base_url, stream):
    provider = OpenAIProvider(base_url=base_url, api_key="unused")
    return await _run(OpenAIResponsesModel("policy", provider=provider), stream)


async def chat(base_url, stream):
    provider = OpenAIProvider(base_url=base_url, api_key="unused")
    return await _run(OpenAIChatModel("policy", provider=provider), stream)


async def _run(model, stream):
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[weather])
    return (await agent.run(QUESTION, event_stream_handler=_drain if stream else None)).output


async def _drain(_, events):
    async for _ in events:
        pass
