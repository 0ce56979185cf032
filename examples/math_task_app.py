"""A task app: an HTTP service that runs one rollout of a maths problem and scores it. It needs math-verify.

    export ROLLOUT_ROUTER_TASK_APP_KEY=choose-a-key
    python examples/math_task_app.py
    rollout-router collect examples/math_problems.jsonl http://127.0.0.1:8101 --batch-groups 4

A model call that fails is reported as `info.error`, so that it is never trained on as a wrong answer.
"""

import argparse
import hmac
import json
import logging
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import httpx
import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException
from math_verify import parse, verify  # type: ignore[import-untyped]
from pydantic import BaseModel, Field

from router.client.link import describe, open_http
from router.collector import read_prompts

logger = logging.getLogger("math_task_app")

KEY_VARIABLE = "ROLLOUT_ROUTER_TASK_APP_KEY"
VALID_CALL, CORRECT_ANSWER = 0.1, 0.9
PREVIEW_LENGTH = 80
COMPARE_SECONDS = 2
NUMBER = re.compile(r"\d[\d.,]*")
SUBMIT = {
    "name": "math_submit",
    "description": "Submit the final answer.",
    "parameters": {
        "type": "object",
        "properties": {"answer": {"type": "string", "description": "A number or an expression, with no words."}},
        "required": ["answer"],
        "additionalProperties": False,
    },
}


class Problem(BaseModel, coerce_numbers_to_str=True):
    seed: int
    problem: str
    answer: str


class Environment(BaseModel):
    seed: int


class PolicyConfig(BaseModel):
    inference_url: str = Field(exclude=True)
    model: str = "policy"
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int = 128


class Policy(BaseModel):
    config: PolicyConfig


class Rollout(BaseModel):
    run_id: str
    env: Environment
    policy: Policy


class Call(BaseModel):
    name: str
    arguments: str


async def ask(http: httpx.AsyncClient, policy: PolicyConfig, problem: str) -> list[Call]:
    body = policy.model_dump(exclude_none=True) | {
        "messages": [{"role": "user", "content": problem}],
        "tools": [{"type": "function", "function": SUBMIT}],
        "tool_choice": {"type": "function", "function": {"name": SUBMIT["name"]}},
    }
    root = policy.inference_url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    # A call waits for as long as the weights are being changed, so the caller is the one to time it out.
    response = await http.post(f"{root}/v1/chat/completions", json=body, timeout=httpx.Timeout(None, connect=10))
    if not response.is_success:
        raise RuntimeError(f"the model call got status {response.status_code}: {response.text}")
    return [Call(**call["function"]) for call in response.json()["choices"][0]["message"].get("tool_calls") or []]


def submitted(calls: list[Call]) -> str:
    """The answer of the one valid call, or "" if there is no such call."""
    if len(calls) != 1 or calls[0].name != SUBMIT["name"]:
        return ""
    try:
        return str(json.loads(calls[0].arguments)["answer"]).strip().strip("$")
    except (ValueError, KeyError, TypeError):
        return ""


def is_correct(answer: str, expected: str) -> bool:
    """math-verify limits its time with a signal, so this has to run on the main thread."""
    # "2 + 3" equals 5, but a policy that is paid for it learns to copy the question.
    if len(NUMBER.findall(answer)) > len(NUMBER.findall(expected)):
        return False
    gold, given = (parse(f"${text}$", parsing_timeout=COMPARE_SECONDS) for text in (expected, answer))
    return bool(verify(gold, given, timeout_seconds=COMPARE_SECONDS))


async def play(http: httpx.AsyncClient, rollout: Rollout, problem: Problem) -> dict[str, Any]:
    calls, info = [], {}
    try:
        calls = await ask(http, rollout.policy.config, problem.problem)
    except (httpx.HTTPError, RuntimeError) as error:
        info["error"] = describe(error)
    answer = submitted(calls)
    valid, correct = float(bool(answer)), float(bool(answer) and is_correct(answer, problem.answer))
    reward = VALID_CALL * valid + CORRECT_ANSWER * correct
    preview = info.get("error") or " ".join(f"{call.name}({call.arguments})" for call in calls)
    logger.info("seed=%d reward=%g valid=%d correct=%d %r", problem.seed, reward, valid, correct, cut(preview))
    tool_calls = [{"tool": SUBMIT["name"], "args": {"answer": answer}}] if answer else []
    step = {"obs": {"problem": problem.problem}, "tool_calls": tool_calls, "reward": reward, "done": True, "info": info}
    scores = {"mean_return": reward, "events_score": valid, "outcome_score": correct}
    return {
        "run_id": rollout.run_id,
        "trajectories": [{"env_id": f"math::{problem.seed}", "policy_id": "policy", "steps": [step], "length": 1}],
        "metrics": scores | {"episode_returns": [reward], "num_steps": 1},
        "aborted": False,
    }


def cut(text: str) -> str:
    return text if len(text) <= PREVIEW_LENGTH else text[:PREVIEW_LENGTH] + "…"


def create_app(problems: dict[int, Problem], key: str) -> FastAPI:
    http = open_http({})

    async def authorized(x_api_key: Annotated[str, Header()] = "") -> bool:
        return hmac.compare_digest(x_api_key.encode(), key.encode())

    async def guard(allowed: Annotated[bool, Depends(authorized)]) -> None:
        if not allowed:
            raise HTTPException(401, "The X-API-Key header is missing or wrong.")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with http:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.get("/health")
    @app.get("/health/rollout")
    async def health(allowed: Annotated[bool, Depends(authorized)]) -> dict[str, Any]:
        return {"status": "healthy", "authorized": allowed}

    @app.get("/info", dependencies=[Depends(guard)])
    @app.get("/task_info", dependencies=[Depends(guard)])
    async def info() -> dict[str, Any]:
        return {"task": {"id": "math"}, "dataset": {"size": len(problems)}, "action_space": {"tools": [SUBMIT]}}

    @app.post("/rollout", dependencies=[Depends(guard)])
    async def run(rollout: Rollout) -> dict[str, Any]:
        if rollout.env.seed not in problems:
            raise HTTPException(404, f"No problem has the seed {rollout.env.seed}.")
        return await play(http, rollout, problems[rollout.env.seed])

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve maths problems as a task app.")
    parser.add_argument("--data", default=Path(__file__).with_name("math_problems.jsonl"), help="JSON Lines")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8101)
    arguments = parser.parse_args()
    if not (key := os.environ.get(KEY_VARIABLE)):
        parser.error(f"set {KEY_VARIABLE} to the key that callers must send")
    try:
        problems = [Problem(**row) for row in read_prompts(arguments.data, Problem.model_validate)]
    except ValueError as error:
        parser.error(str(error))
    logging.basicConfig(format="%(asctime)s %(message)s")
    logger.setLevel(logging.INFO)
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    app = create_app({problem.seed: problem for problem in problems}, key)
    uvicorn.run(app, host=arguments.host, port=arguments.port, access_log=False)


if __name__ == "__main__":
    main()
