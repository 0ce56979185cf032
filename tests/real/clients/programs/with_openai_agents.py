from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from task import INSTRUCTIONS, QUESTION, weather


async def responses(base_url, stream):
    return await _run(OpenAIProvider(base_url=base_url, api_key="unused"), stream)


async def previous_response(base_url, stream):
    return await _run(OpenAIProvider(base_url=base_url, api_key="unused"), stream, auto_previous_response_id=True)


async def chat(base_url, stream):
    return await _run(OpenAIProvider(base_url=base_url, api_key="unused", use_responses=False), stream)


async def _run(provider, stream, **options):
    agent = Agent(name="forecaster", model="policy", instructions=INSTRUCTIONS, tools=[function_tool(weather)])
    config = RunConfig(model_provider=provider, tracing_disabled=True)
    if not stream:
        return (await Runner.run(agent, QUESTION, run_config=config, **options)).final_output
    result = Runner.run_streamed(agent, QUESTION, run_config=config, **options)
    async for _ in result.stream_events():
        pass
    return result.final_output
