import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sessions.messages import Demands, Frame, Message, Tool
from sessions.replies.reader import Delta
from tests.sessions.replies.models import call, calling, calls_of

FULL = call("search", exact=True, limit=3, order="7", query="  123 é\n x", sizes=[1, 2], zone="9")
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def stream(reader, tokens, cuts=None):
    chunks = np.split(tokens, range(1, len(tokens)) if cuts is None else sorted(cuts))
    return [delta for chunk in chunks for delta in reader.feed(chunk)] + reader.finish()


def meaning(message):
    return message.content, message.reasoning, calls_of(message)


def test_reads_back_the_calls_that_the_template_writes(model):
    reply = calling(FULL, call("clock")) if model.parallel else calling(FULL)
    prompt, tokens = model.sampled(reply)
    assert meaning(model.read(tokens, prompt)) == meaning(reply)


def test_reads_back_the_text_that_the_template_writes(model):
    prompt, tokens = model.sampled(Message("assistant", "It is <b>late</b>.", "Let me see."))
    message = model.read(tokens, prompt)
    assert message.content.strip() == "It is <b>late</b>."
    assert message.reasoning == ("Let me see." if "Let me see." in model.vocabulary.decode(tokens) else "")


def test_a_cut_call_never_vanishes(model):
    prompt, tokens = model.sampled(calling(call("search", query="needle in hay")))
    for length in range(len(tokens)):
        message = model.read(tokens[:length], prompt)
        if message.tool_calls:
            assert calls_of(message) == [("search", {"query": "needle in hay"})]
        else:
            assert ("needle" in message.content) == ("needle" in model.vocabulary.decode(tokens[:length]))


@pytest.mark.parametrize("options", [{"frame": Frame()}, {"demands": Demands("none")}])
def test_a_call_is_text_where_none_may_be_made(model, options):
    prompt, tokens = model.sampled(calling(call("search", query="needle")))
    message = model.read(tokens, prompt, **options)
    assert not message.tool_calls
    assert "needle" in message.content


def test_any_tokens_read_the_same_in_any_chunks(model):
    replies = [calling(FULL, reasoning="Hm."), calling(call("clock")), Message("assistant", "So 👩‍👩‍👧", "Hm.")]
    sampled = [model.sampled(reply)[1].tolist() for reply in replies]
    spans = st.builds(
        lambda ids, a, b: ids[a : a + b], st.sampled_from(sampled), st.integers(0, 60), st.integers(1, 60)
    )
    texts = ["\n", "\n\n", " ", '"', "\\", "}", "<", "STOP", "ST", "é€", " " * 90]
    fragments = st.one_of(
        st.sampled_from([ids[:-1] for ids in sampled]),
        spans,
        st.sampled_from([model.tokens(text).tolist() for text in texts]),
        st.sampled_from([[token] for token in model.vocabulary.added]),
        st.lists(st.integers(0, model.checkpoint.vocab_size + 9), max_size=3),
    )
    prompt = model.prompt()

    @settings(max_examples=60)
    @given(st.lists(fragments, max_size=8), st.sampled_from([(), ("STOP", "T\n")]), st.lists(st.integers(0, 150)))
    def check(parts, stop, cuts):
        tokens = np.array([token for part in parts for token in part], np.int32)
        whole = model.read(tokens, prompt, stop=stop)
        for chunking in (cuts, None):
            reader = model.reader(prompt, stop=stop)
            deltas = stream(reader, tokens, chunking)
            assert meaning(reader.message) == meaning(whole)
            assert all(sum(map(bool, (d.content, d.reasoning, d.tool_call))) == 1 for d in deltas)
            assert reader.message == calling(
                *(delta.tool_call for delta in deltas if delta.tool_call),
                content="".join(delta.content for delta in deltas),
                reasoning="".join(delta.reasoning for delta in deltas),
            )
        assert all(isinstance(arguments, dict) for _, arguments in calls_of(whole))

    check()


def test_text_and_reasoning_stream_token_by_token(load):
    qwen = load("qwen3")
    reader = qwen.reader()
    fed = [reader.feed(token) for token in qwen.tokens("<think>\none two\n</think>\n\nthree four").reshape(-1, 1)]
    assert [deltas for deltas in fed if deltas] == [
        [Delta(reasoning="one")],
        [Delta(reasoning=" two")],
        [Delta("three")],
        [Delta(" four")],
    ]


@pytest.mark.parametrize("text", ["  two  spaces\n\n", "\n\n<tool", "a <think>b</think> c", "a<|im_end|>b", ""])
def test_plain_content_is_passed_as_sampled(load, text):
    assert load("qwen3").read(text + "<|im_end|>") == Message("assistant", text)


def test_think_tags_are_text_to_a_model_whose_template_has_none(load):
    assert load("smollm2").read("<think>a</think>b").content == "<think>a</think>b"


def test_reasoning_that_the_prompt_opened_is_reasoning_even_if_cut(load):
    assert load("qwen3_5_think").read("Let me") == Message("assistant", reasoning="Let me")


def test_a_user_cannot_open_reasoning(load):
    qwen = load("qwen3")
    assert qwen.read("Hi", qwen.renderer.opening(Frame(), [Message("user", "<think>")])).content == "Hi"


def test_a_split_character_arrives_whole_and_a_cut_one_not_at_all(load):
    model = load("smollm2")
    tokens = model.tokens("👩‍👩‍👧 龘")
    assert "".join(delta.content for delta in stream(model.reader(), tokens)) == "👩‍👩‍👧 龘"
    assert model.read(tokens[:-1]).content == "👩‍👩‍👧 "


@pytest.mark.parametrize(
    ("text", "stop", "content", "matched"),
    [
        ("x = 1</code>\n", ("</code>",), "x = 1", "</code>"),
        ("an Observation follows", ("serv",), "an Ob", "serv"),
        ("a </cod", ("</code>",), "a </cod", None),
        ("one two three", ("one two three", "two"), "one ", "two"),
        ("a a a b", ("a a b", ""), "a ", "a a b"),
    ],
)
def test_a_stop_string_is_trimmed_and_never_leaks(load, text, stop, content, matched):
    model = load("smollm2")
    for cuts in ([], None):
        reader = model.reader(stop=stop)
        assert "".join(delta.content for delta in stream(reader, model.tokens(text), cuts)) == content
        assert reader.matched_stop == matched


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "search", "arguments": {"query": }}',
        '{"name": "search", "arguments": {"query": "a}}',
        '{"name": "search", "arguments": [1]}',
        '{"name": "search", "args": {"query": "a"}}',
        '{"name": 7, "arguments": {}}',
        '{"name": "search", "arguments": {"limit": NaN}}',
        '{"name": "search", "arguments": {"query": "\\ud800"}}',
        pytest.param("[" * 5000, id="deep"),
        "null",
        "",
    ],
)
def test_a_malformed_call_stays_as_text_beside_a_good_one(load, body):
    text = f"So:\n<tool_call>\n{body}\n</tool_call>\n"
    assert meaning(load("qwen3").read(text + CLOCK)) == (text, "", [("clock", {})])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "search"}', {}),
        ('{"arguments": "{\\"query\\": \\"a\\"}", "name": "search"}', {"query": "a"}),
        ('{"name": "search", "arguments": {"query": "\\"</tool_call>"}}', {"query": '"</tool_call>'}),
    ],
)
def test_json_calls_are_read_in_their_common_variants(load, body, arguments):
    assert meaning(load("qwen3").read(f"<tool_call>{body}</tool_call>")) == ("", "", [("search", arguments)])


def test_gpt_oss_may_name_the_tool_after_the_channel(load):
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}<|call|>"
    )
    assert meaning(load("gptoss").read(text)) == ("Looking.", "Hm.", [("clock", {})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "string"}, "123", "123"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, " 1.5 ", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "object"}, "{'a': [1, True]}", {"a": [1, True]}),
        ({"type": "array"}, "[{1}]", "[{1}]"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_a_bare_argument_is_cast_by_its_schema(load, schema, text, value):
    frame = Frame((Tool("f", "F.", {"type": "object", "properties": {"x": schema}}),))
    reply = f"</think><tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (read,) = load("qwen3_5_think").read(reply, frame=frame).tool_calls
    assert read.arguments == json.dumps({"x": value})


def test_an_unclosed_argument_does_not_pass_for_an_absent_one(load):
    text = "<tool_call>\n<function=search>\n<parameter=query>\na\n</function>\n</tool_call>"
    assert load("qwen3_5_think").read("</think>" + text) == Message("assistant", text)


def test_call_ids_are_fresh_and_of_the_shape_that_mistral_wants(load):
    ids = {each.id for each in load("qwen3").read(CLOCK * 200).tool_calls}
    assert len(ids) == 200
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)
