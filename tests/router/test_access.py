import json
import logging

import httpx
import pytest

from router.http.agents import MAX_BODY
from tests.fake_sglang import Reply
from tests.harness import SSL, ok, refused, user

CHAT = {"messages": [user("Hi")]}
KEY = "admin-secret"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
async def guarded(start_router):
    """A router with an admin key, and a client that does not have it."""
    router = await start_router(admin_key=KEY)
    async with httpx.AsyncClient(base_url=router.url, verify=SSL, trust_env=False) as stranger:
        yield router, stranger


async def test_a_session_id_opens_its_agent_routes_and_nothing_else(guarded):
    router, stranger = guarded
    session = await router.session()
    ok(await stranger.post(f"{session.path}/v1/chat/completions", json=CHAT))
    ok(await stranger.get("/health"))
    paths = ok(await router.http.get("/openapi.json"))["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods if "/v1/" not in path]
    assert len(routes) > 10
    for method, path in [*routes, ("get", "/openapi.json")]:
        for headers in ({}, bearer(session.id), bearer(KEY[:-1])) if path != "/health" else ():
            response = await stranger.request(method, path.replace("{session_id}", session.id), headers=headers)
            refused(response, 401, "invalid_api_key")


@pytest.mark.parametrize("header", ["authorization", "x-api-key", "x-session-id"])
async def test_a_header_names_the_session_under_v1(guarded, header):
    router, stranger = guarded
    session = await router.session()

    async def call(id):
        headers = bearer(id) if header == "authorization" else {header: id}
        return await stranger.post("/v1/chat/completions", json=CHAT, headers=headers)

    ok(await call(session.id))
    refused(await call(session.id[:-1]), 404, "session_not_found")
    assert len(await session.samples()) == 1


async def test_a_call_that_names_no_session_needs_the_key_and_is_not_recorded(guarded, fake):
    router, stranger = guarded
    body = CHAT | {"presence_penalty": 1, "top_k": 5}
    refused(await stranger.post("/v1/chat/completions", json=body, headers=bearer("sk-other")), 401)
    ok(await router.http.post("/v1/chat/completions", json=body))
    assert not fake.requests[0].get("return_sampling_mask")
    assert ok(await router.http.get("/sessions"))["sessions"] == []


@pytest.mark.parametrize("path", ["/sessions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example"},
        {"host": "127.0.0.1.evil.example"},
        {"origin": "http://evil.example"},
        {"origin": "null"},
    ],
)
async def test_with_no_key_foreign_hosts_and_origins_are_refused(router, path, headers):
    refused(await router.http.post(path, json=CHAT, headers=headers), 403)


async def test_with_no_key_loopback_is_taken_by_any_of_its_names(router):
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.2"):
        created = ok(await router.http.post("/sessions", headers={"host": host, "origin": f"http://{host}"}))
        assert created["base_url"].startswith(f"http://{host}/")


async def test_logs_hold_no_key_session_id_or_message_text(start_router, fake, caplog):
    for name in ("router", "sessions", "engines", "uvicorn"):
        caplog.set_level(logging.DEBUG, name)
    router = await start_router(admin_key=KEY)
    session = await router.session()
    fake.replies += ["confidential", Reply(status=500)]
    await session.chat([user("confidential")])
    refused(await session.post([user("confidential")]), 502)
    await session.finish(reward=1)
    logged = "".join(record.getMessage() for record in caplog.records if record.name != "httpx")
    assert logged
    assert not any(secret in logged for secret in (KEY, session.id, "confidential"))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "UTF-8"),
        (b'{"messages": [{"role": "user", "content": "\\ud83d and so on"}]}', "surrogate"),
        (b'{"messages": [], "x": ' + b"[" * 100_000, "messages"),
        (b'{"x": ' + b"[" * 100_000, "nested"),
        (b"[]", "object"),
        ({}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "wizard"),
        ({"messages": [user(5)]}, "messages[0].content"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "image_url"),
        ({"messages": [user([{"type": "input_audio", "input_audio": {}}])]}, "input_audio"),
        ({"messages": [user("")] * 100_001}, "100000"),
        (CHAT | {"chat_template_kwargs": {"a": nested(70)}}, "nested"),
        (CHAT | {"temperature": "1"}, "temperature"),
        (CHAT | {"top_k": 2.5}, "top_k"),
        (CHAT | {"top_k": 5000}, "4096"),
        (CHAT | {"max_tokens": 0}, "max_tokens"),
        (CHAT | {"input_ids": [1]}, "input_ids"),
        (CHAT | {"lora_path": "x"}, "lora_path"),
        (CHAT | {"logprob_start_len": 0}, "logprob_start_len"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_told_its_cause_and_changes_nothing(router, session, fake, body, cause):
    before = await session.inspect()
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = await router.http.post(f"{session.path}/v1/chat/completions", content=content)
    assert cause in refused(response, 400)["message"]
    assert (fake.requests, await session.inspect()) == ([], before)


@pytest.mark.parametrize("declared", [True, False])
async def test_a_body_past_the_limit_is_refused(router, session, declared):
    async def chunks():
        for _ in range(MAX_BODY // 2**20 + 1):
            yield b" " * 2**20

    content = b" " * (MAX_BODY + 1) if declared else chunks()
    refused(await router.http.post(f"{session.path}/v1/chat/completions", content=content), 413, "request_too_large")


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/nothing", 404),
        ("PUT", "/sessions", 405),
        ("POST", "/v1/embeddings", 404),
        ("GET", "/v1/chat/completions", 405),
    ],
)
async def test_a_wrong_route_is_an_error_of_the_same_shape(router, method, path, status):
    refused(await router.http.request(method, path), status)
