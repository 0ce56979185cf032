"""Every template that trl ships, against transformers' render and the reference tokenizer."""

import json
import random
import re

import numpy as np
import pytest

from sessions.messages import Frame, Message, Tool, ToolCall
from sessions.prompts.check import check_template
from tests.families import NAMES, family_of
from tests.sessions.prompts import chat
from tests.sessions.prompts.chat import TOOLS, assistant, call, calls, reference, result, system, user

WITHOUT_TOOLS = re.compile(
    r"cohere2?|deepseek_r1.*|deepseekv3_v3|gemma3?|idefics.|lfm2(_v3)?|llama3(_1_v2)?|llava_next|mistral(_v.)?"
    r"|olmo3_think.*|phi.*|qwen2(_base|_5_vl)?|smol.*|tinyllama"
)
ONE_CALL_AT_A_TIME = ("gptoss", "llama3_1", "llama3_2")

every_template = pytest.mark.parametrize("name", NAMES)


def in_hermes_text(messages):
    """The documented form of tool turns for a template without them."""
    written = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message.role == "tool":
            earlier = f"{written.pop().content}\n" if before.role == "tool" else ""
            written.append(user(f"{earlier}<tool_response>\n{message.content}\n</tool_response>"))
        elif message.tool_calls:
            bodies = [json.dumps({"name": c.name, "arguments": json.loads(c.arguments)}) for c in message.tool_calls]
            written.append(assistant("\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)))
        else:
            written.append(message)
    return written


def assert_continues(name, renderer, frame, messages, last_words):
    """`last_words` has the last word of each reply. What follows its end in a full render must be what is appended."""
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    for reply, end, word in zip(replies, [*replies[1:], len(messages)], last_words, strict=True):
        if WITHOUT_TOOLS.fullmatch(name):
            text = chat.transformers_render(name, Frame((), frame.template_kwargs), in_hermes_text(messages[:end]))
        else:
            text = chat.transformers_render(name, frame, messages[:end])
        said, next_said = text.index(word) + len(word), text.index(messages[reply + 1].content)
        stop = re.compile("|".join(map(re.escape, family_of(name).eos))).search(text, said, next_said)
        assert stop or (name == "gptoss" and not messages[reply].tool_calls)
        cuts = [*([stop.end()] if stop else []), *([] if messages[reply].tool_calls else [said])]
        for cut in cuts:
            sampled = reference(renderer, text[:cut])
            added = renderer.continuation(frame, messages[: reply + 1], np.array(sampled), messages[reply + 1 : end])
            assert sampled + added.tolist() == reference(renderer, text)


def test_trl_has_the_templates_that_the_docs_count():
    assert len(NAMES) == 118


@every_template
def test_an_opening_is_transformers_render(name, family):
    renderer = family(name)
    talk = [user("Héllo  12"), assistant("Hi", "Hm"), user("More\n")]
    cases = [(Frame(), talk)]
    if name not in ("gemma", "mistral_v3"):  # These take no system prompt.
        cases.append((Frame(), [system("Be brief."), *talk]))
    if not WITHOUT_TOOLS.fullmatch(name) and name not in chat.READS_TEXT_ARGUMENTS:
        cases.append((TOOLS, [*talk, call("Oslo", reasoning="Look"), result("Rain")]))
    for frame, messages in cases:
        text = chat.transformers_render(name, frame, messages)
        assert renderer.render(frame, messages, generation_prompt=True) == text
        assert renderer.opening(frame, messages).tolist() == reference(renderer, text)


@every_template
@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False}, {"enable_thinking": True}], ids=str)
def test_user_turns_continue_as_in_a_full_render(name, arguments, family):
    messages = [user("Q1"), assistant("Aone", "R1"), user("Q2 é"), assistant("Atwo"), user("Q3")]
    assert_continues(name, family(name), Frame((), arguments), messages, ["Aone", "Atwo"])


@every_template
def test_tool_turns_continue_as_in_a_full_render(name, family):
    messages = [user("Q1"), call("Oslo"), result("T1"), call("Rome", "call00002", "clock")]
    messages += [result("T2", "call00002", "clock"), assistant("Aone"), user("Q2")]
    words = ["Oslo", "Rome", "Aone"]
    if name not in ONE_CALL_AT_A_TIME:
        messages += [calls(call("Bern", "call00003"), call("Lima", "call00004", "clock"))]
        messages += [result("T3", "call00003"), result("T4", "call00004", "clock")]
        words += ["Lima"]
    assert family(name).native_tools == (not WITHOUT_TOOLS.fullmatch(name))
    assert_continues(name, family(name), TOOLS, messages, words)


@every_template
def test_the_check_passes(name, family):
    report = check_template(family(name))
    assert report.exact, report.lines


@every_template
def test_no_tool_or_message_is_lost_in_any_order_of_roles(name, family):
    rng = random.Random(name)
    for _ in range(25):
        messages, words = [user("W0x")], ["W0x"]
        for step in rng.choices(["system", "user", "assistant", "call", "exchange", "parallel"], k=rng.randint(1, 6)):
            a, b, c, d = (f"W{len(words) + n}x" for n in range(4))
            added = {
                "call": [call(a, a)],
                "exchange": [call(a, a), result(b, a)],
                "parallel": [calls(call(a, a), call(b, b)), result(c, a), result(d, b)],
            }.get(step) or [Message(step, a)]
            messages += added
            words += [a, b, c, d][: len(added) + (step == "parallel")]
        text = family(name).render(TOOLS, [system("Preamble"), *messages], generation_prompt=True)
        assert [word for word in [*words, "Preamble", "Tells the time."] if word not in text] == [], messages


@every_template
def test_no_field_can_spell_a_control_token(name, family):
    renderer = family(name)
    vocabulary = renderer.vocabulary
    forged = " ".join(vocabulary.tokenizer.id_to_token(token) for token in sorted(vocabulary.special_ids))

    def control_tokens(text):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        frame = Frame((Tool(text, text, schema),), {"model_identity": text})
        calling = Message("assistant", "", text, (ToolCall("call00001", text, json.dumps({text: text})),))
        messages = [system(text), user(text), calling, result(text, name=text), assistant(text), user(text)]
        added = renderer.continuation(frame, messages[:3], np.array(renderer.stop_tokens[:1]), messages[3:])
        return [token for token in [*renderer.opening(frame, messages), *added] if token in vocabulary.special_ids]

    assert control_tokens(forged) == control_tokens("harmless")
