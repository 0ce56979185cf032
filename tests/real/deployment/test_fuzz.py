"""No request and no reply of the model gives a 5xx or a hang, and a session's ID opens nothing but its own routes."""

import asyncio
import copy
import json
import random

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from openapi_spec_validator import validate
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.fake_sglang import assert_exact
from tests.families import family_checkpoint
from tests.harness import ok, user
from tests.router.dialects.wire import FUNCTION, SCHEMA, call
from tests.trainer import cut, played

KEY = "admin-secret"
EXAMPLES = 20
MUTANTS = 400


@pytest.fixture(scope="module")
def model_dir(model_dir, tmp_path_factory):
    return family_checkpoint("qwen3", tmp_path_factory.mktemp("qwen3"), model_dir)


@pytest.fixture
def database_url(postgres):
    """It is the stricter of the two about what it stores."""
    return postgres.new_database()


@pytest.fixture
async def router(start_router):
    return await start_router(admin_key=KEY)


async def test_the_description_is_valid_and_has_the_agent_routes(router):
    description = ok(await router.http.get("/openapi.json"))
    validate(description)
    assert {"/v1/responses", "/sessions/{session_id}/v1/chat/completions"} <= description["paths"].keys()


def explore(operation, router, http):
    modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(st.one_of(modes), st.booleans())
    def attempt(case, known):
        if known and "session_id" in case.path_parameters:
            case.path_parameters["session_id"] = http.post(f"{router.url}/sessions").json()["session_id"]
        if known and "name" in case.path_parameters:
            case.path_parameters["name"] = "known"
        # These two wait for as long as they are asked to.
        if operation.label == "PUT /batches/{name}" and isinstance(case.body, dict):
            case.body["timeout"] = 0
        if operation.label == "GET /evals/{name}" and isinstance(case.query, dict):
            case.query.pop("timeout", None)
        checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
        case.call_and_validate(router.url, session=http, checks=checks, timeout=30, allow_redirects=False)

    attempt()


async def test_schemathesis_finds_no_5xx_and_no_answer_that_breaks_the_description(router):
    await played(router, [1, 0], queue="known")
    await cut(router, "known", 1, queue="known")
    description = ok(await router.http.get("/openapi.json"))
    # The router would call whatever address was made up for it.
    del description["paths"]["/engines"]["post"]
    del description["components"]["securitySchemes"], description["security"]
    for path in description["paths"].values():
        for operation in path.values():
            operation.pop("security", None)
    operations = [result.ok() for result in schemathesis.openapi.from_dict(description).get_all_operations()]
    assert len(operations) > 35
    with requests.Session() as http:
        http.trust_env, http.headers["x-api-key"] = False, KEY
        # A pause would hold every turn after it.
        for operation in sorted(
            operations, key=lambda each: (each.path.startswith("/weights"), each.method == "delete")
        ):
            await asyncio.to_thread(explore, operation, router, http)


ARGUMENTS = '{"city": "Oslo"}'
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "stream": False, "chat_template_kwargs": {"a": 1}}
BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            user("Hi"),
            {
                "role": "assistant",
                "reasoning_content": "Hm",
                "tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": ARGUMENTS}}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Rain"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "response_format": {"type": "text", "json_schema": {"schema": SCHEMA}},
        "stop": ["END"],
        "n": 1,
        "logprobs": True,
        "top_logprobs": 2,
        "max_tokens": 200,
        **SAMPLING,
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": "auto",
        "text": {"format": {"type": "text", "schema": SCHEMA}},
        "previous_response_id": None,
        "reasoning": {"effort": "low"},
        "max_output_tokens": 200,
        **SAMPLING,
    },
    "messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            user("Hi"),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            user([{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}]),
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto", "name": "weather"},
        "thinking": {"type": "enabled"},
        "stop_sequences": ["END"],
        "max_tokens": 200,
        **SAMPLING,
    },
}
WORDS = ["", " ", "\0", "😀", "<|im_end|>", "<think>", "{{ 1 / 0 }}", "{", "[]", "a" * 5000, "NaN", '{"a": 1e999}']
WORDS += ["assistant", "system", "tool", "required", "any", "none", "json_schema", "json_object", "array", "disabled"]
ODD = [None, True, 0, -1, 2, 1e-320, 1e308, 2**31, 2**64, 10**400, [], {}, [[]], [None], {"$ref": "#"}, {"": None}]
FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", call("Oslo"), "END", "\n", '"', "}", *WORDS[2:9]]
FRAGMENTS += [
    f'<tool_call>{{"name": "weather", "arguments": {odd}}}</tool_call>' for odd in ("1e999", '"\\ud800"', "[" * 80)
]
FRAGMENTS += [call("\\ud800"), call("\\u0000"), call('", "n": NaN, "m": "'), call('", "n": 1' + "0" * 30 + ', "m": "')]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def mutant(body, dice):
    body = json.loads(json.dumps(body | {"stream": dice.random() < 0.5}))
    for _ in range(dice.randint(0, 2)):
        (owner, key), (donor, donated) = dice.choices(places(body), k=2)
        alike = WORDS if isinstance(owner[key], str) else ODD
        owner[key] = copy.deepcopy(dice.choice([dice.choice(alike), dice.choice(alike + ODD), donor[donated]]))
        if dice.random() < 0.15:
            del owner[key]
    return body


@pytest.mark.parametrize("route", BODIES)
async def test_mutants_of_a_request_and_of_a_reply_give_no_5xx_and_only_exact_samples(router, fake, route):
    dice, answered = random.Random(route), 0
    for _ in range(MUTANTS // 20):
        session = await router.session()
        for _ in range(20):
            fake.replies.clear()
            fake.replies.append("".join(dice.choices(FRAGMENTS, k=dice.randint(0, 5))))
            body, reply = json.dumps(mutant(BODIES[route], dice)), fake.replies[0]
            answer = await asyncio.wait_for(router.http.post(f"{session.path}/v1/{route}", content=body), 30)
            assert answer.status_code in (200, 400), (answer.text, body, reply)
            assert "failed unexpectedly" not in answer.text, (body, reply)
            answered += answer.is_success
        await session.inspect()
        for sample in await session.samples():
            assert_exact(sample)
    assert answered > MUTANTS / 3


async def test_a_session_id_opens_no_other_route_and_no_other_session(router, fake):
    mine, theirs = await router.session(), await router.session()
    fake.replies.append("confidential")
    answer = ok(await router.http.post(f"{theirs.path}/v1/responses", json={"input": "confidential"}))
    before, paths = await theirs.inspect(), ok(await router.http.get("/openapi.json"))["paths"]
    del router.http.headers["authorization"]
    namings = [{"authorization": f"Bearer {mine.id}"}, {"x-api-key": mine.id}, {"x-session-id": mine.id}]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    for method, path in (route for route in routes if "/v1/" not in route[1] and route[1] != "/health"):
        for id in (mine.id, theirs.id):
            target = path.replace("{session_id}", id)
            for headers in namings:
                assert (await router.http.request(method, target, headers=headers)).status_code == 401
            detour = await router.http.request(method, f"{mine.path}/v1/%2E%2E/%2E%2E/%2E%2E{target}")
            assert detour.status_code == 404
    stolen = await router.http.post(
        f"{mine.path}/v1/responses", json={"previous_response_id": answer["id"], "input": "Hi"}
    )
    assert stolen.is_client_error
    ok(await router.http.post(f"{mine.path}/v1/responses", json={"input": "Hi"}, headers={"x-session-id": theirs.id}))
    router.http.headers["authorization"] = f"Bearer {KEY}"
    assert await theirs.inspect() == before
