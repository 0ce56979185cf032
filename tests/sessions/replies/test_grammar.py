import json
import random
import re

import jsonschema
import numpy as np
import pytest
import xgrammar
from transformers import PreTrainedTokenizerFast

from sessions.errors import Invalid
from sessions.messages import Demands, Frame, Message, Tool
from tests.sessions.replies.models import SEARCH, TOOLS, call, calling, calls_of

FULL = call("search", exact=True, limit=3, order="7", query=" a\nb", sizes=[1, 2], zone="9")
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
REPLIES = {
    "text": Message("assistant", "Hello.", "Hm."),
    "json": Message("assistant", '{"n": 1}', "Hm."),
    "search": calling(FULL, reasoning="Hm."),
    "clock": calling(call("clock")),
    "both": calling(call("search", query="a"), call("clock")),
    "unknown tool": calling(call("other")),
    "missing argument": calling(call("search", limit=3)),
    "wrong argument": calling(call("search", limit=100, query="a")),
}
DEMANDS = {
    "none": (Demands("none"), {"text", "json"}),
    "required": (Demands("required"), {"search", "clock", "both"}),
    "named": (Demands("required", ("search",), False), {"search"}),
    "allowed": (Demands("auto", ("clock",)), {"text", "json", "clock"}),
    "single": (Demands(parallel_tool_calls=False), {"text", "json", "search", "clock"}),
    "json": (Demands("none", json_schema=SCHEMA), {"json"}),
    "json or calls": (Demands(json_schema=SCHEMA), {"json", "search", "clock", "both"}),
}


class Judge:
    """xgrammar over single bytes and the added tokens, which compiles far sooner than over a whole vocabulary."""

    def __init__(self, model):
        self.model = model
        single = [token for token in range(300) if len(model.vocabulary.token_bytes(token)) == 1]
        self.ids = [*single, *model.vocabulary.added]
        self.stops = [self.ids.index(token) for token in model.renderer.stop_tokens]
        self.pieces = [model.vocabulary.token_bytes(token) for token in self.ids]
        self.compiler = xgrammar.GrammarCompiler(
            xgrammar.TokenizerInfo(self.pieces, stop_token_ids=self.stops), max_threads=1
        )

    def matcher(self, grammar):
        return xgrammar.GrammarMatcher(self.compiler.compile_structural_tag(grammar))

    def accepts(self, grammar, text):
        matcher = self.matcher(grammar)
        return matcher.accept_string(text) and matcher.accept_token(self.stops[0])

    def walk(self, grammar, rng):
        """Random allowed tokens, with leaps along the grammar's own literals so that free text comes to an end."""
        literals = re.findall(r'"value":("(?:[^"\\]|\\.)+")', grammar)
        leaps = [json.loads(text) for text in literals] + ['"', "'", "]", "}"]
        matcher, mask, tokens = self.matcher(grammar), xgrammar.allocate_token_bitmask(1, len(self.ids)), []
        while not matcher.is_terminated():
            if rng.random() < 0.3 and (leap := next(filter(matcher.accept_string, rng.sample(leaps, 3)), None)):
                tokens += self.model.tokens(leap).tolist()
                continue
            matcher.fill_next_token_bitmask(mask)
            bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")[: len(self.ids)]
            allowed = np.flatnonzero(bits).tolist()
            plain = [index for index in allowed if self.pieces[index].isascii()]
            index = self.stops[0] if self.stops[0] in allowed and rng.random() < 0.2 else rng.choice(plain or allowed)
            assert matcher.accept_token(index)
            tokens.append(self.ids[index])
        return np.array(tokens, np.int32)


@pytest.fixture(scope="session")
def judge(model):
    return Judge(model)


@pytest.mark.parametrize(("demands", "expected"), DEMANDS.values(), ids=DEMANDS)
def test_accepts_of_what_the_template_writes_just_what_is_demanded(model, judge, demands, expected):
    names = [name for name in REPLIES if model.parallel or name != "both"]
    accepted = set()
    for name in names:
        prompt, tokens = model.sampled(REPLIES[name])
        if judge.accepts(model.grammar(demands, prompt), model.vocabulary.decode(tokens[:-1])):
            accepted.add(name)
    assert accepted == expected.intersection(names)


@pytest.mark.parametrize("name", ["required", "named", "allowed", "single", "json", "json or calls"])
def test_any_walk_is_read_as_what_was_demanded(model, judge, name):
    demands, _ = DEMANDS[name]
    prompt = model.prompt()
    grammar, rng = model.grammar(demands, prompt), random.Random(0)
    for _ in range(8):
        message = model.read(judge.walk(grammar, rng), prompt, demands=demands)
        calls = calls_of(message)
        assert demands.parallel_tool_calls or len(calls) <= 1
        for tool, arguments in calls:
            assert tool in (demands.tool_names or ("search", "clock"))
            jsonschema.validate(arguments, SEARCH.parameters if tool == "search" else {"const": {}})
        if demands.tool_choice == "required":
            assert (bool(calls), message.content) == (True, ""), message
        elif demands.json_schema and not calls:
            jsonschema.validate(json.loads(message.content), SCHEMA)


def test_a_forced_call_may_be_written_in_the_real_tokens(load):
    model = load("mistral_medium_3_5_v2")  # Its tags are special tokens.
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(model.checkpoint.path / "tokenizer.json"))
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, stop_token_ids=list(model.renderer.stop_tokens))
    prompt, tokens = model.sampled(calling(FULL, reasoning="Hm."))
    compiled = xgrammar.GrammarCompiler(info, max_threads=1).compile_structural_tag(
        model.grammar(Demands("required"), prompt)
    )
    matcher = xgrammar.GrammarMatcher(compiled)
    assert all(map(matcher.accept_token, tokens.tolist()))
    assert matcher.is_terminated()


def test_a_weak_model_has_no_room_to_loop_on_whitespace(load):
    model = load("smollm2")
    judge = Judge(model)
    forced = [(Demands("required"), '<tool_call>\n{"name": "search", "arguments": {'), (DEMANDS["json"][0], "{")]
    for demands, start in forced:
        assert judge.matcher(model.grammar(demands)).accept_string(start + " ")
        assert not judge.matcher(model.grammar(demands)).accept_string(start + " " * 20)
        assert not judge.matcher(model.grammar(demands)).accept_string("\n" * 3)


def test_reasoning_follows_the_prompt(load):
    model = load("qwen3")
    judge, text = Judge(model), '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    starts = {"": {"", "<think>Hm</think>"}, "<think>\n": {"Hm</think>", "<think>Hm</think>"}, "</think>\n\n": {""}}
    for ending, expected in starts.items():
        grammar = model.grammar(Demands("required"), model.tokens("assistant\n" + ending))
        assert {s for s in ("", "Hm</think>", "<think>Hm</think>") if judge.accepts(grammar, s + text)} == expected


@pytest.mark.parametrize("template", ["qwen3", "glm4moe", "lfm2_2_5_vl_v2"])
@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({"type": "object", "properties": {}}, {}, {"a": 1}),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}, {"a": "x"}),
        ({"$ref": "#/$defs/A", "$defs": {"A": SCHEMA}}, {"n": 2}, {"n": 3}),
        ({"properties": {"a": {"type": "string", "pattern": "^x+$"}}}, {"a": "xx"}, {"a": "y"}),
        ({"properties": {"a": {"type": "string", "maxLength": 2}}}, {"a": "xx"}, {"a": "xxx"}),
        ({"properties": {"a": {"enum": [f"v{n}" for n in range(250)]}}}, {"a": "v249"}, {"a": "v250"}),
        ({"properties": {"a": {"type": "object"}, "b": {}}}, {"a": {"k": [1]}, "b": "x"}, {"a": 1}),
    ],
)
def test_arguments_follow_the_tools_schema(load, template, parameters, good, bad):
    model, frame = load(template), Frame((Tool("f", "F.", parameters),))
    grammar = model.grammar(Demands("required"), frame=frame)
    texts = [model.vocabulary.decode(model.sampled(calling(call("f", **each)), frame)[1][:-1]) for each in (good, bad)]
    assert [Judge(model).accepts(grammar, text) for text in texts] == [True, False]


@pytest.mark.parametrize(
    ("template", "schema"), [("lfm2_2_5_vl_v2", {"type": "string"}), ("glm4moe", {"$ref": "#/$defs/Many"})]
)
def test_a_small_schema_cannot_grow_into_a_huge_grammar(load, template, schema):
    properties = {f"p{number}": schema for number in range(500)}
    parameters = {"properties": properties, "$defs": {"Many": {"enum": list(range(500))}}}
    with pytest.raises(Invalid, match="larger than 8 MiB"):
        load(template).grammar(Demands("required"), frame=Frame((Tool("f", "F.", parameters),)))


@pytest.mark.parametrize(
    ("frame", "demands"),
    [(TOOLS, Demands()), (Frame(), Demands("none")), (Frame(), Demands(parallel_tool_calls=False))],
)
def test_there_is_no_grammar_where_nothing_needs_forcing(load, frame, demands):
    assert load("qwen3").grammar(demands, frame=frame) is None


@pytest.mark.parametrize(
    ("frame", "demands", "cause"),
    [(Frame(), Demands("required"), "no `tools`"), (TOOLS, Demands("required", ("absent",)), "'absent'")],
)
def test_contradictory_demands_are_refused(load, frame, demands, cause):
    with pytest.raises(Invalid, match=cause) as refusal:
        load("qwen3").grammar(demands, frame=frame)
    assert refusal.value.param == "tool_choice"
