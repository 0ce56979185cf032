"""Real agent frameworks run a tool loop through the router, on a scripted engine whose every reply has reasoning."""

import asyncio
import json
import os
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import pytest

from tests.fake_sglang import FakeSGLang, Reply, assert_exact
from tests.families import family_checkpoint
from tests.harness import Router

PYTHON = Path(os.environ.get("CLIENTS_DIR", "~/.cache/rollout-router/clients")).expanduser().absolute() / "bin/python"
RUNNER = Path(__file__).parent / "programs/run.py"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}

ANSWER = "It is warmest in Orléans."
RESULTS = ("20 degrees in Oslo", "35 degrees in Orléans", "15 degrees in Rio")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def thinking(*replies):
    return [f"<think>\nThis is step {step}.\n</think>\n\n{reply}" for step, reply in enumerate(replies)]


OSLO, ORLEANS, RIO = (call("weather", city=city, hours=1.5) for city in ("Oslo", "Orléans", "Rio"))
TOOL_LOOP = thinking(f"I will look. \n{OSLO}\n{ORLEANS}", RIO, ANSWER)
FORCED_LOOP = thinking(f"{OSLO}\n{ORLEANS}", RIO, call("final_answer", answer=ANSWER))
CODE_LOOP = thinking(
    '<code>\nprint(weather("Oslo", 1), weather("Orléans", 1))\n</code>',
    '<code>\nprint(weather("Rio", 1))\n</code>',
    f'<code>\nfinal_answer("{ANSWER}")\n</code>',
)
SHELL_LOOP = thinking(
    "\n".join(
        call("bash", command=f"echo $(({n} * 5)) degrees in {city}") for n, city in ((4, "Oslo"), (7, "Orléans"))
    ),
    "One more.\n" + call("bash", command="echo $((3 * 5)) degrees in Rio"),
    call("bash", command=f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {ANSWER}"),
)


class Run(NamedTuple):
    function: str
    replies: list[str] = TOOL_LOOP
    samples: int = 1
    streams: tuple[bool, ...] = (False, True)


PROGRAMS = {
    "openai": [Run("chat"), Run("responses"), Run("previous_response")],
    "anthropic": [Run("messages"), Run("without_v1")],
    "openai_agents": [Run("responses"), Run("previous_response"), Run("chat")],
    "pydantic_ai": [Run("responses"), Run("chat")],
    "langchain": [Run("chat"), Run("responses")],
    "litellm": [Run("chat")],
    # smolagents rewrites each reply before it sends it back.
    "smolagents": [Run("tool_calling", FORCED_LOOP, samples=3), Run("code", CODE_LOOP, samples=3)],
    "mini_swe_agent": [Run("chat", SHELL_LOOP, streams=(False,))],
}


@pytest.fixture(scope="module")
def checkpoint(model_dir, tmp_path_factory):
    return family_checkpoint("qwen3", tmp_path_factory.mktemp("qwen3"), model_dir)


@asynccontextmanager
async def started(program, home):
    """The program inherits no keys, proxies or settings. What it prints shows when a test fails."""
    assert PYTHON.exists(), f"{PYTHON} is missing. Make a virtual environment there from requirements.txt."
    environment = {"PATH": os.defpath, "HOME": str(home), **OFFLINE}
    process = await asyncio.create_subprocess_exec(
        PYTHON, RUNNER, f"with_{program}", stdin=PIPE, stdout=PIPE, cwd=home, env=environment
    )

    async def ask(*order):
        process.stdin.write(json.dumps(order).encode() + b"\n")
        line = await asyncio.wait_for(process.stdout.readline(), 180)
        assert line, f"{program} failed at {order}"
        return json.loads(line)

    try:
        yield ask
    finally:
        if process.returncode is None:
            process.kill()
        process.stdin.close()
        await process.wait()


@pytest.mark.parametrize("program", PROGRAMS)
async def test_a_tool_loop_leaves_exact_samples(program, checkpoint, tmp_path):
    async with (
        started(program, tmp_path) as ask,
        FakeSGLang(checkpoint, context_length=16_384) as fake,
        Router(model=checkpoint, engine=[fake.url], data_dir=tmp_path / "data", heartbeat=0.001) as router,
    ):
        for run in PROGRAMS[program]:
            for stream in run.streams:
                # Slow enough for heartbeats to come before and between the tokens.
                fake.replies += [Reply(text, delay=0.01, token_delay=0.002 * stream) for text in run.replies]
                session = await router.session()
                print(f"{run.function}, stream={stream}")
                assert await ask(run.function, session.base_url, stream) == {"answer": ANSWER, "other_hosts": []}
                # A reply under a grammar is drawn whole, even for an agent that streams.
                if "structural_tag" not in fake.requests[-1]["sampling_params"]:
                    assert fake.requests[-1].get("stream", False) == stream
                check_samples(await session.samples(), run, fake.tokenizer)


def check_samples(samples, run, tokenizer):
    assert len(samples) == run.samples
    trained = []
    for sample in samples:
        assert_exact(sample)
        trained += [token for token, loss in zip(sample["tokens"], sample["loss_mask"], strict=True) if loss]
    assert tokenizer.decode(trained, skip_special_tokens=True) == "".join(run.replies)
    last = tokenizer.decode(samples[-1]["tokens"])
    assert [result for result in RESULTS if result not in last] == []
