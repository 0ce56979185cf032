"""The manual's Python and curl examples run as they are printed, but for the router's address and a run's size."""

import asyncio
import json
import subprocess
import sys
import textwrap
from itertools import count
from types import SimpleNamespace

import pytest
from openai import OpenAI
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from router.client import AsyncClient, Client, converters
from router.collector import Collector
from tests.engines.embedded.replies import ask, prompt
from tests.fake_sglang import FakeSGLang
from tests.harness import Router, Session, ok, user
from tests.manual import PAGES, examples
from tests.real.clients.test_frameworks import ANSWER, SHELL_LOOP, call, started
from tests.router.client.test_converters import Digits, batch_of, sample, two_groups
from tests.tiny_models import save_tiny_model
from tests.trainer import counts

EXAMPLES = [each for page in PAGES for each in examples(page) if each.language.startswith("py") or "curl " in each.code]
SMALLER = {"range(100)": "range(2)", "groups=16": "groups=2", '"cuda"': '"cpu"'}
# About half of the fake engine's random replies have a k.
PROMPTS = [{"id": n, "question": f"Question {n}", "answer": "k"} for n in range(4)]

CHAT_TOOLS = "tools = [{'type': 'function', 'function': function}]"
FRAMEWORKS = {
    "agents.md#openai": (
        f"from openai import OpenAI; {CHAT_TOOLS}; flat_tools = [{{'type': 'function', **function}}]",
        [ANSWER, ANSWER],
    ),
    "agents.md#anthropic": (
        "from anthropic import Anthropic; tools = [{'name': 'weather', 'input_schema': function['parameters']}]",
        [ANSWER],
    ),
    "agents.md#openai-agents": ("from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool", [ANSWER]),
    "agents.md#pydantic-ai": (
        "from pydantic_ai import Agent; from pydantic_ai.models.openai import OpenAIResponsesModel\n"
        "from pydantic_ai.providers.openai import OpenAIProvider",
        [ANSWER],
    ),
    "agents.md#langchain-openai": (
        "from langchain_core.tools import tool; from langchain_openai import ChatOpenAI",
        [ANSWER],
    ),
    "agents.md#litellm": (f"import litellm; {CHAT_TOOLS}", [ANSWER]),
    "agents.md#smolagents": (
        "from smolagents import OpenAIModel, ToolCallingAgent, tool",
        [call("final_answer", answer=ANSWER)],
    ),
    "agents.md#mini-swe-agent": (
        "from minisweagent.agents.default import DefaultAgent\n"
        "from minisweagent.environments.local import LocalEnvironment\n"
        "from minisweagent.models.litellm_model import LitellmModel",
        [SHELL_LOOP[-1].partition("</think>\n\n")[2]],
    ),
}
"""What each example leaves out, and the replies that see it to its end."""

tested = [*FRAMEWORKS]


def example(place):
    """Gives the test that example as `code`."""
    tested.append(place)
    return pytest.mark.parametrize("code", [each.code for each in EXAMPLES if each.place == place], ids=lambda _: "")


def unversioned(place):
    return place.rstrip("0123456789").removesuffix("-") if place.startswith("agents.md") else place


@pytest.fixture
async def fake(model_dir):
    async with FakeSGLang(model_dir, context_length=8192) as fake:
        yield fake


@pytest.fixture
async def router(model_dir, fake, tmp_path, monkeypatch):
    async with Router(model=model_dir, engine=[fake.url], data_dir=tmp_path / "data") as router:
        monkeypatch.setenv("ROLLOUT_ROUTER_URL", router.url)
        monkeypatch.chdir(tmp_path)
        yield router


@pytest.fixture
def client(router):
    with Client(router.url) as client:
        yield client


@pytest.fixture
def run(router):
    """Examples block, so they run on a thread beside the router. Gives the names that one has left."""

    def run(code, **names):
        for printed, used in (SMALLER | {"http://127.0.0.1:8000": router.url}).items():
            code = code.replace(printed, used)
        exec(code, names)
        return names

    return run


@pytest.fixture(scope="module")
def tiny_model(model_dir, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), model_dir)


def collecting(client):
    rewards = count()

    async def agent(task, session):
        await session.chat([user(task["question"])])
        return next(rewards)

    return Collector(client, PROMPTS, agent, batch_groups=2, group_size=2, max_staleness=1)


async def assert_two_steps_were_taken(router):
    assert (await counts(router))["version"] == 2
    assert [ok(await router.http.get(f"/batches/step-{step}"))["acknowledged"] for step in (0, 1)] == [True, True]


def test_no_example_goes_unrun():
    assert sorted(unversioned(each.place) for each in EXAMPLES) == sorted(tested)


@example("README.md#use")
async def test_the_readme_records_a_rollout(code, run, fake):
    fake.replies.append("It is 42.")
    names = await asyncio.to_thread(run, code)
    assert names["sample"].info.reward == 1
    assert fake.tokenizer.decode(names["sample"].tokens[names["sample"].loss_mask == 1].tolist()) == "It is 42."


@example("client.md#the-python-client")
async def test_the_training_loop_takes_steps(code, run, client, router, tiny_model):
    def train():
        with collecting(client):
            return run(code, model=AutoModelForCausalLM.from_pretrained(tiny_model), checkpoint=str(tiny_model))

    loss = (await asyncio.to_thread(train))["loss"]
    assert loss.isfinite()
    assert loss.requires_grad
    await assert_two_steps_were_taken(router)


@example("client.md#sessions-and-groups")
async def test_a_session_is_finished_with_its_score(code, run, client, router, fake):
    def my_agent(openai):
        with openai:
            return openai.chat.completions.create(model="policy", messages=[user("Hi")]).choices[0].message.content

    fake.replies.append("Hello")
    names = await asyncio.to_thread(run, code, client=client, OpenAI=OpenAI, my_agent=my_agent, score=len)
    [sample] = ok(await router.http.get(f"/sessions/{names['session'].id}/samples?format=json"))["samples"]
    assert (sample["reward"], sample["metadata"]) == (5, {"task": 7})


@example("client.md#engines-and-weights")
async def test_weights_are_pushed_and_broadcast(code, run, client, fake):
    seen = []
    await asyncio.to_thread(
        run, code, client=client, broadcast_weights=lambda: seen.append((fake.version, fake.paused))
    )
    assert [*seen, (fake.version, fake.paused)] == [(7, True), (8, False)]


@example("collector.md#the-collector")
async def test_the_collector_feeds_a_trainer(code, run, router, tmp_path):
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    names = await asyncio.to_thread(run, code, checkpoint="checkpoint")
    assert len(names["batch"]) == 2 * 8
    await assert_two_steps_were_taken(router)


@example("collector.md#evals")
async def test_an_eval_runs_beside_training(code, run, client):
    def evaluate():
        with collecting(client) as collector:
            return run(code, collector=collector, held_out=PROMPTS)["report"]

    report = await asyncio.to_thread(evaluate)
    assert (report.complete, report.step, report.finished) == (True, 10, len(PROMPTS))


@example("training.md#groups-batches-and-evals")
async def test_curl_takes_a_group_to_a_batch(code, router, tmp_path):
    async def shell(script):
        strict = 'curl() { command curl -q --fail --silent --show-error --noproxy "*" "$@"; }\n'
        command = "sh", "-ec", strict + script.replace("localhost:8000", router.url)
        return await asyncio.to_thread(subprocess.check_output, command)

    create, _, rest = code.partition("# Run an agent")
    for reward, created in enumerate(json.loads(await shell(create))["sessions"]):
        await Session(router, created).chat([user("Go")])
        await Session(router, created).finish(reward=reward)
    await shell(rest.partition("\n")[2])
    assert len(load_file(tmp_path / "step-1.safetensors")["offsets"]) == 8 + 1
    assert ok(await router.http.get("/batches/step-1"))["acknowledged"]


@example("embedded-engine.md#the-embedded-engine")
async def test_the_embedded_engine_samples_with_an_adapter(code, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained("adapters/math")
    names = {"folder": tiny_model, "tokenizer": Tokenizer.from_file(str(tiny_model / "tokenizer.json"))}
    exec(code, names)
    try:
        [piece] = [piece async for piece in names["engine"].generate(ask(prompt(4), adapter="math"))]
    finally:
        await names["engine"].close()
    assert piece.finish == "length"


@example("trainers.md#miles-and-slime")
async def test_slime_gets_groups_of_samples(code, run):
    args = SimpleNamespace(n_samples_per_prompt=2, rollout_top_p=1)
    theirs = {"args": args, "RolloutSamplingMask": dict, "Sample": SimpleNamespace(from_dict=dict)}
    samples = run(code, batch=two_groups(), tokenizer=Digits(), **theirs, **vars(converters))["samples"]
    assert [[each["reward"] for each in group] for group in samples] == [[0, 0.25], [0.5, 0.75]]


@example("trainers.md#verl")
async def test_verl_gets_a_rollout(code, run, router, fake):
    fake.replies.append("Hello")
    async with AsyncClient(router.url) as client, client.session() as session:
        await session.chat([user("Hi")])
        await session.finish(reward=1)
        function = f"async def loop():\n{textwrap.indent(code, '    ')}"
        output = await run(function, session=session, AgentLoopOutput=dict, **vars(converters))["loop"]()
    assert (fake.tokenizer.decode(output["response_ids"]), output["reward_score"]) == ("Hello", 1)


@example("trainers.md#open-instruct")
async def test_open_instruct_gets_a_result_for_a_group(code, run):
    batch = batch_of(*(sample(number) for number in range(8)))
    for info in batch.infos:
        info.prompt_id = "7"
    result = run(code, batch=batch, queries={"7": [10, 11]}, GenerationResult=dict, **vars(converters))["result"]
    assert (result["index"], len(result["responses"])) == (7, 8)


@example("trainers.md#trl")
async def test_trl_gets_a_steps_batch_and_its_rewards(code, run):
    collector = SimpleNamespace(batch={"step-3": two_groups()}.get)
    theirs = {"model": None, "GRPOTrainer": lambda _, **settings: SimpleNamespace(**settings)}
    trainer = run(code.replace(", ...)", ")"), collector=collector, **theirs, **vars(converters))["trainer"]
    trainer.state, trainer.num_generations = SimpleNamespace(global_step=3), 2
    assert trainer.reward_funcs(**trainer.rollout_func([], trainer)) == [0, 0.25, 0.5, 0.75]


@example("trainers.md#the-router-as-miles-session-server")
async def test_miles_generates_with_the_routers_address(code, run, monkeypatch):
    async def generate(input):
        return input.args.session_server_ip, input.args.session_server_ports

    generate.add_arguments = print
    hub = SimpleNamespace(agentic_tool_call=SimpleNamespace(generate=generate))
    monkeypatch.setitem(sys.modules, "miles.rollout.generate_hub", hub)
    assert await run(code)["generate"](SimpleNamespace(args=SimpleNamespace())) == ("127.0.0.1", [8000])


async def test_each_framework_is_answered(router, fake, tmp_path):
    async with started("manual", tmp_path) as program:
        for each in EXAMPLES:
            if framework := FRAMEWORKS.get(unversioned(each.place)):
                preamble, replies = framework
                fake.replies += replies
                session = await router.session()
                answer = await program("example", session.base_url, f"{preamble}\n{each.code}")
                assert answer["other_hosts"] == [], each.place
                assert len((await session.inspect())["turns"]) == len(replies), each.place
