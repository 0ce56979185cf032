from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool
from task import QUESTION, weather


def tool_calling(base_url, stream):
    return _run(ToolCallingAgent, base_url, stream)


def code(base_url, stream):
    return _run(CodeAgent, base_url, stream)


def _run(kind, base_url, stream):
    model = OpenAIModel("policy", api_base=base_url, api_key="unused")
    return str(kind(tools=[tool(weather)], model=model, stream_outputs=stream, max_steps=3).run(QUESTION))
