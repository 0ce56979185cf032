"""Which turn a request continues, and why it branches when it does."""

import asyncio

import pytest

from tests.fake_sglang import assert_exact
from tests.families import family_checkpoint
from tests.harness import assistant, ok, user

HI = [user("Hi")]


def tool(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}


TOOLS = [tool("scale", a="number"), tool("now")]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def result(reply):
    return {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "done"}


def with_call(reply, **function):
    [made] = reply["tool_calls"]
    return reply | {"tool_calls": [made | {"function": made["function"] | function}]}


async def shape(session):
    """Each turn's parent and branch reason."""
    for sample in await session.samples():
        assert_exact(sample)
    return [(turn["parent"], turn["branch_reason"]) for turn in (await session.inspect())["turns"]]


async def texts(session, trained=True):
    """Each sample's text: all of it, or only what has loss."""
    decode = session.router.model.vocabulary.decode
    return [
        decode([token for token, loss in zip(each["tokens"], each["loss_mask"], strict=True) if loss or not trained])
        for each in await session.samples()
    ]


CHAIN = [(None, None), (0, None)]
NULLS = dict.fromkeys(("refusal", "annotations", "audio", "function_call", "tool_calls", "parsed"))


@pytest.mark.parametrize(
    ("sampled", "echo"),
    [
        ("ok \n", assistant("ok")),
        ("ok", assistant("\nok\n")),
        ("", assistant(None)),
        ("", {"role": "assistant"}),
        ("ok then", assistant([{"type": "text", "text": "ok "}, {"type": "text", "text": "then"}])),
        ("ok", assistant("ok", **NULLS)),
        ("x = 1\n</code> and more", assistant("x = 1\n</code>")),
    ],
)
async def test_an_echo_with_the_same_meaning_continues_the_turn(session, fake, sampled, echo):
    fake.replies.append(sampled)
    await session.chat(HI, stop="</code>")
    await session.chat([user([{"type": "text", "text": "Hi"}]), echo, user("On")])
    assert await shape(session) == CHAIN


@pytest.mark.parametrize(
    ("sampled", "echoed", "same"),
    [
        ('{"a":1.50}', '{"a": 1.5}', True),
        ('{"a":1e1,"b":"\\u00e9"}', '{"b": "é", "a": 10.0}', True),
        ("{}", "", True),
        ('{"a":1.50}', '{"a": 1.6}', False),
        ('{"a":1}', '{"a": true}', False),
        ('{"a":1}', '{"a": 1', False),
    ],
)
async def test_arguments_are_compared_as_json(session, fake, sampled, echoed, same):
    fake.replies.append(call("scale", sampled))
    reply = await session.chat(HI, tools=TOOLS)
    await session.chat([*HI, with_call(reply, arguments=echoed), result(reply)], tools=TOOLS[::-1])
    assert await shape(session) == (CHAIN if same else [(None, None), (None, "reply_changed")])


async def test_a_changed_reply_is_context_and_the_original_keeps_its_loss(session, fake):
    fake.replies += ["A", "It is 4.", "C"]
    history = [*HI, await session.chat(HI), user("2+2?")]
    await session.chat(history)
    await session.chat([*history, assistant("It is 5."), user("Sure?")])
    assert await shape(session) == [*CHAIN, (0, "reply_changed")]
    assert await texts(session) == ["A<|im_end|>It is 4.<|im_end|>", "C<|im_end|>"]
    assert "It is 5." in (await texts(session, trained=False))[1]


async def test_only_the_assistants_whitespace_is_forgiven(session):
    await session.chat([user("Hi "), await session.chat(HI), user("On")])
    assert await shape(session) == [(None, None), (None, "new_conversation")]


@pytest.mark.parametrize("continued", [0, 1])
async def test_a_repeated_request_is_a_sibling_and_either_can_be_continued(session, continued):
    replies = [await session.chat(HI), await session.chat(HI)]
    await session.chat([*HI, replies[continued], user("On")])
    assert await shape(session) == [(None, None), (None, "repeated"), (continued, None)]
    assert len(await session.samples()) == 2


async def test_concurrent_repeats_are_recorded_as_such(session):
    await asyncio.gather(*(session.chat(HI) for _ in range(8)))
    assert await shape(session) == [(None, None)] + [(None, "repeated")] * 7


async def test_each_of_many_siblings_is_found_and_compared_with(session):
    openings = [[{"role": "system", "content": "Only this"}], *([user(f"Task {index}")] for index in range(11))]
    replies = [await session.chat(opening) for opening in openings]
    for index in (0, 1, 11):
        await session.chat([*openings[index], replies[index], user("On")])
    await session.chat(openings[5])
    await session.chat([*openings[6], assistant("Changed"), user("On")])
    found = await shape(session)
    assert found[1:12] == [(None, "new_conversation")] * 11
    assert found[12:] == [(0, None), (1, None), (11, None), (None, "repeated"), (None, "reply_changed")]


async def test_choices_are_sibling_branches(session):
    history = [*HI, await session.chat(HI), user("Three ways")]
    choices = ok(await session.post(history, n=3))["choices"]
    await session.chat([*history, choices[1]["message"], user("That one")])
    assert await shape(session) == [*CHAIN, (0, "repeated"), (0, "repeated"), (2, None)]
    assert [sum(sample["loss_mask"]) for sample in await session.samples()] == [24, 12, 24]


async def test_equal_siblings_are_told_apart_by_call_id(session, fake):
    fake.replies += [call("scale", '{"a": 1}')] * 2
    first, _ = await session.chat(HI, tools=TOOLS), await session.chat(HI, tools=TOOLS)
    await session.chat([*HI, with_call(first, arguments='{"a":1.0}'), result(first)], tools=TOOLS)
    assert (await shape(session))[2] == (0, None)


async def test_equal_siblings_are_continued_childless_first_and_then_newest_first(session, fake):
    fake.replies += ["Same"] * 2
    history = [*HI, await session.chat(HI), user("On")]
    await session.chat(HI)
    for _ in range(3):
        await session.chat(history)
    assert [parent for parent, _ in await shape(session)] == [None, None, 1, 0, 1]


async def test_interleaved_conversations_are_two_samples(session):
    a, b = [user("A")], [user("B")]
    for history in (a, b, a, b):
        history += [await session.chat(history), user("On")]
    assert await shape(session) == [(None, None), (None, "new_conversation"), (0, None), (1, None)]
    assert len(await session.samples()) == 2


async def test_a_dropped_reply_is_still_trained(session, fake):
    fake.replies += ["No call", "Sorry"]
    await session.chat(HI)
    await session.chat([*HI, user("Call a tool")])
    assert await shape(session) == [(None, None), (None, "reply_dropped")]
    assert await texts(session) == ["No call<|im_end|>", "Sorry<|im_end|>"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"tools": TOOLS}, "tools_changed"), ({"chat_template_kwargs": {"mood": 1}}, "template_kwargs_changed")],
)
async def test_other_tools_or_template_arguments_start_a_branch(session, change, reason):
    await session.chat([*HI, await session.chat(HI), user("On")], **change)
    assert await shape(session) == [(None, None), (None, reason)]


async def test_a_billing_line_that_changes_with_each_request_keeps_one_chain(session):
    def system(hash):
        return {"role": "system", "content": f"x-anthropic-billing-header: cc_version=2; cch={hash};\nYou code."}

    await session.chat([system("b2"), *HI, await session.chat([system("a1"), *HI]), user("On")])
    assert await shape(session) == CHAIN


async def test_malformed_tool_json_is_content_and_its_tokens_are_recorded(session, fake):
    fake.replies.append(raw := call("scale", '{"a": }'))
    reply = await session.chat(HI, tools=TOOLS)
    assert (reply["content"], reply.get("tool_calls")) == (raw, None)
    assert await texts(session) == [raw + "<|im_end|>"]


@pytest.mark.parametrize("cache_mb", [0, 1024])
async def test_any_router_on_the_store_continues_a_session(start_router, cache_mb):
    routers = [await start_router(cache_mb=cache_mb) for _ in range(2)]
    session, history = await routers[0].session(), []
    for turn in range(5):
        session.router = routers[turn % 2]
        history += [user("On")]
        history += [await session.chat(history)]
    assert await shape(session) == [(None, None), *((turn, None) for turn in range(4))]


class TestOtherTemplates:
    @pytest.fixture
    def model_dir(self, request, model_dir, tmp_path_factory):
        folder = tmp_path_factory.getbasetemp() / f"history-{request.param}"
        return folder if folder.exists() else family_checkpoint(request.param, folder, model_dir)

    @pytest.mark.parametrize("model_dir", ["qwen3"], indirect=True)
    @pytest.mark.parametrize("content", ["Yes.", "<think>\nHmm.\n</think>\nYes."])
    async def test_reasoning_stays_in_context_when_the_echo_omits_or_inlines_it(self, session, fake, content):
        fake.replies.append("<think>\nHmm.\n</think>\n\nYes.")
        assert (await session.chat(HI))["reasoning_content"].strip() == "Hmm."
        await session.chat([*HI, assistant(content), user("On")])
        assert await shape(session) == CHAIN
        assert (await texts(session))[0].startswith("<think>\nHmm.\n</think>\n\nYes.<|im_end|>")

    @pytest.mark.parametrize("model_dir", ["qwen3"], indirect=True)
    async def test_reasoning_that_was_cut_is_closed_whatever_the_echo_makes_of_it(self, session, fake):
        fake.replies.append("<think>\nLet me think about all of this for a while")
        reply = await session.chat(HI, max_tokens=6)
        for echo in (reply, assistant(""), assistant(f"<think>{reply['reasoning_content']}</think>")):
            await session.chat([*HI, echo, user("On")])
        assert [parent for parent, _ in await shape(session)] == [None, 0, 0, 0]
        [prompt] = {session.router.model.vocabulary.decode(request["input_ids"]) for request in fake.requests[1:]}
        assert "</think><|im_end|>" in prompt

    @pytest.mark.parametrize("model_dir", ["qwen3"], indirect=True)
    @pytest.mark.parametrize("echoed", [True, False])
    async def test_a_session_can_follow_the_template_and_strip_earlier_reasoning(self, router, fake, echoed):
        session, history = await router.session(earlier_reasoning="template"), [*HI]
        for thought, text in [("One.", call("now", "{}")), ("Two.", "Noon."), ("Three.", "Yes."), ("Four.", "Bye.")]:
            fake.replies.append(f"<think>\n{thought}\n</think>\n\n{text}")
            reply = await session.chat(history, tools=TOOLS)
            history += [reply if echoed else reply | {"reasoning_content": None}]
            history += [result(reply) if reply.get("tool_calls") else user("On")]
        prompts = [router.model.vocabulary.decode(request["input_ids"]) for request in fake.requests]
        assert [[word for word in ("One.", "Two.", "Three.") if word in prompt] for prompt in prompts] == [
            [],
            ["One."],
            [],
            [],
        ]
        assert await shape(session) == [*CHAIN, (None, "reasoning_stripped"), (None, "reasoning_stripped")]

    @pytest.mark.parametrize("model_dir", ["qwen3"], indirect=True)
    async def test_a_requests_template_arguments_go_over_the_sessions(self, router, fake):
        session = await router.session(chat_template_kwargs={"enable_thinking": False})
        await session.chat(HI)
        await session.chat(HI, chat_template_kwargs={"enable_thinking": True})
        prompts = [router.model.vocabulary.decode(request["input_ids"]) for request in fake.requests]
        assert [prompt.endswith("</think>\n\n") for prompt in prompts] == [True, False]

    @pytest.mark.parametrize("model_dir", ["glm4moe"], indirect=True)
    async def test_a_stop_token_that_opens_the_next_turn_stands_once_with_loss(self, router, session, fake):
        text = "\n<think></think>\n<tool_call>now\n</tool_call><|observation|>"
        fake.replies += [router.model.vocabulary.tokenizer.encode(text, add_special_tokens=False).ids, "Noon"]
        reply = await session.chat(HI, tools=TOOLS)
        await session.chat([*HI, reply, result(reply)], tools=TOOLS)
        assert [(await texts(session, trained))[0].count("<|observation|>") for trained in (True, False)] == [1, 1]

    @pytest.mark.parametrize("model_dir", ["qwen3_5_think", "gemma"], indirect=True)
    @pytest.mark.parametrize("role", ["system", "developer"])
    async def test_a_late_system_message_is_rendered_in_place(self, session, fake, role):
        fake.replies.append("Hello")
        await session.chat([*HI, await session.chat(HI), {"role": role, "content": "Be brief."}, user("Onward")])
        assert await shape(session) == CHAIN
        [text] = await texts(session, trained=False)
        assert text.index("Hello") < text.index("Be brief.") < text.index("Onward")
