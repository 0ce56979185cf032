"""Whatever a request holds, making its prompt neither fails the session nor holds up the event loop."""

import json
import sys
import threading

import pytest

from tests.harness import assistant, ok, refused, user

HI = [user("Hi")]
LONG = "word " * 10_000


def tools(**function):
    return [{"type": "function", "function": {"name": "now", **function}}]


def called(**function):
    call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}", **function}}
    return [*HI, assistant("", tool_calls=[call]), *HI]


def lists_near_the_recursion_limit():
    """Some of them can be parsed, and not written out again from a few frames further down."""
    limit = sys.getrecursionlimit()
    return ["[" * depth + "]" * depth for depth in range(limit - 100, limit, 2)]


async def test_arguments_of_any_depth_are_context(session):
    for nested in lists_near_the_recursion_limit():
        ok(await session.post(called(arguments=f'{{"a": {nested}}}'), max_tokens=1))


async def test_a_deep_schema_is_refused_before_the_template_is_asked_about_reasoning(router):
    session = await router.session(earlier_reasoning="template")
    messages = [*HI, assistant("Hello", reasoning_content="Hmm."), *HI]
    body = json.dumps({"messages": messages, "tools": tools(parameters={"a": "NESTED"})})
    for nested in lists_near_the_recursion_limit():
        content = body.replace('"NESTED"', nested)
        refused(await router.http.post(f"{session.path}/v1/chat/completions", content=content), 400)


@pytest.mark.parametrize(
    ("body", "inline"),
    [
        ({"messages": called(), "tools": tools()}, True),
        ({"messages": [user(LONG)]}, False),
        ({"messages": [user("Hi") | {"name": LONG}]}, False),
        ({"messages": [*HI, assistant("Hello", reasoning_content=LONG), *HI]}, False),
        ({"messages": called(name=LONG)}, False),
        ({"messages": HI, "tools": tools(description=LONG)}, False),
        ({"messages": HI, "chat_template_kwargs": {"documents": [LONG]}}, False),
    ],
)
async def test_long_text_is_tokenized_off_the_event_loop_wherever_it_stands(router, session, monkeypatch, body, inline):
    vocabulary, threads = router.model.vocabulary, []
    encode = vocabulary.encode
    monkeypatch.setattr(vocabulary, "encode", lambda text: threads.append(threading.current_thread()) or encode(text))
    await session.post(**body)
    assert [thread is threading.main_thread() for thread in threads] == [inline]


@pytest.mark.parametrize("route", ["/sessions", "/groups"])
async def test_template_arguments_that_no_turn_could_use_are_refused_at_creation(router, route):
    body = {"chat_template_kwargs": {"add_generation_prompt": True}} | ({"size": 2} if route == "/groups" else {})
    assert "add_generation_prompt" in refused(await router.http.post(route, json=body), 400)["message"]
    assert ok(await router.http.get("/sessions"))["sessions"] == []


async def test_an_empty_list_of_allowed_tools_does_not_allow_them_all(session):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
    assert "allowed_tools" in refused(await session.post(HI, tools=tools(), tool_choice=choice), 400)["param"]


async def test_only_an_eos_token_ends_a_reply_whose_form_is_forced(start_router, fake, tmp_path):
    """The template's closer is text to a grammar, which allows it inside a string."""
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|endoftext|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    session = await (await start_router(chat_template=template)).session()
    forced = '{"a": "<|endoftext|>"}'
    tokens = session.router.model.vocabulary.tokenizer.encode(f"{forced}<|im_end|>", add_special_tokens=False).ids
    fake.replies += [tokens, tokens]
    assert (await session.chat(HI, response_format={"type": "json_object"}))["content"] == forced
    assert (await session.chat(HI, tools=tools(), tool_choice="none"))["content"] == '{"a": "'


async def test_text_that_the_template_leaves_out_counts_against_the_cache(start_router):
    router = await start_router(cache_mb=1)
    light, heavy = await router.session(), await router.session()
    await light.chat(HI)
    assert light.id in router.service.cache.ids()
    await heavy.chat([*HI, assistant("Hello", reasoning_content="x" * 2**20), *HI])
    assert heavy.id not in router.service.cache.ids()
