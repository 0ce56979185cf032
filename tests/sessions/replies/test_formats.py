import json
from dataclasses import replace

import pytest

from sessions.errors import Invalid, Unusable
from sessions.messages import Demands, Frame
from sessions.prompts.renderer import Renderer
from sessions.replies.formats import BUILT_IN, choose_format
from tests.sessions.replies.models import FORMAT_OF, calls_of

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}@{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open_pattern": r"(?=[\s\S]*?</think>)", "close_pattern": r"</think>\s*"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)",
            "close": "<|im_end|>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close_pattern": r"<\|im_end\|>\s*|$"},
    },
}


def variant(model, name=None, **changes):
    checkpoint = replace(model.checkpoint, **changes)
    renderer = Renderer(checkpoint, model.vocabulary)
    return replace(model, checkpoint=checkpoint, renderer=renderer, format=choose_format(checkpoint, renderer, name))


@pytest.mark.parametrize(("template", "expected"), FORMAT_OF.items())
def test_the_format_is_chosen_from_the_template(load, template, expected):
    chosen = load(template).format
    assert (chosen.name, chosen.warning) == (expected, None)


def test_every_built_in_format_is_tested_on_a_real_template():
    assert set(FORMAT_OF.values()) == set(BUILT_IN)


def test_tools_are_refused_if_no_format_reads_their_calls(load):
    model = variant(load("smollm2"), template=TEMPLATE)
    with pytest.raises(Invalid, match="No known reply format") as refusal:
        model.grammar(Demands())
    assert (str(refusal.value), refusal.value.param) == (model.format.warning, "tools")
    assert model.grammar(Demands(), frame=Frame()) is None
    assert model.read("Hello<|im_end|>", frame=Frame()).content == "Hello"


def test_the_checkpoints_own_template_reads_what_no_built_in_does(load):
    model = variant(load("smollm2"), template=TEMPLATE, response_template=RESPONSE_TEMPLATE)
    assert (model.format.name, model.format.warning) == ("checkpoint", None)
    reader = model.reader()
    for token in model.tokens('Hm</think> So\n@search{"query": "a"}<|im_end|>').reshape(-1, 1):
        reader.feed(token)
    reader.finish()
    message = reader.message
    assert (message.reasoning, message.content, calls_of(message)) == ("Hm", "So\n", [("search", {"query": "a"})])
    assert model.read("Two\nlines\n<|im_end|>").content == "Two\nlines\n"
    with pytest.raises(Invalid, match="has no grammar") as refusal:
        model.grammar(Demands("required"))
    assert refusal.value.param == "tool_choice"


def test_a_built_in_that_reads_as_well_is_preferred_for_its_grammar(load):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    own = RESPONSE_TEMPLATE | {"fields": {"tool_calls": calls, "content": {}}}
    assert variant(load("smollm2"), response_template=own).format.name == "hermes"


def test_a_name_or_a_file_overrides_the_choice(load, tmp_path):
    assert variant(load("smollm2"), "glm").format.name == "glm"
    file = tmp_path / "mine.json"
    grammar = {"markers": ["@"], "calls": {"forms": ["@{name}{arguments}"]}}
    file.write_text(json.dumps({"response_template": RESPONSE_TEMPLATE, "grammar": grammar}))
    model = variant(load("smollm2"), str(file))
    assert calls_of(model.read("@clock{}<|im_end|>")) == [("clock", {})]
    assert "@clock" in model.grammar(Demands("required"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "neither one of hermes"), ("{", "not valid"), ('{"response_template": {}}', "fields must be")],
)
def test_an_unknown_or_broken_format_is_unusable(load, tmp_path, content, cause):
    if content:
        (tmp_path / "mine").write_text(content)
    with pytest.raises(Unusable, match=cause):
        variant(load("smollm2"), str(tmp_path / "mine"))
