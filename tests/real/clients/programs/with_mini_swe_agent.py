from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel
from task import INSTRUCTIONS, QUESTION


def chat(base_url, stream):
    model = LitellmModel(
        model_name="openai/policy",
        model_kwargs={"api_base": base_url, "api_key": "unused"},
        cost_tracking="ignore_errors",
    )
    agent = DefaultAgent(
        model, LocalEnvironment(), system_template=INSTRUCTIONS, instance_template="{{task}}", step_limit=3
    )
    return agent.run(QUESTION)["submission"].strip()
