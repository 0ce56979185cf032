import pytest

from sessions.prompts.check import check_template

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chatml(header="", messages="messages", closer="<|im_end|>"):
    turn = "<|im_start|>{{ m.role }}" + header + "\n{{ m.content }}" + closer + "\n"
    return "{% for m in " + messages + " %}" + turn + "{% endfor %}" + PROMPT


def test_a_plain_template_is_exact_and_the_report_says_how_tools_are_offered(family):
    report = check_template(family("qwen3", chatml()))
    assert report.exact
    assert "exactly" in report.lines[0]
    assert any("Hermes" in line for line in report.lines)


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        (chatml(header=" {{ loop.index }}"), "user 3"),
        (chatml(header=" {{ loop.previtem.content[:3] if loop.previtem }}"), "user Say"),
        (chatml(messages="messages[-5:]"), "leaves out message 1"),
        (chatml(closer="").replace("<|im_start|>", "### "), "would not stop"),
        ("{{ raise_exception('Too long') if messages | length > 6 }}" + chatml(), "Too long"),
        ("{{ '<|im_end|>' | upper }}" + chatml(), "the first prompt"),
    ],
    ids=["numbers its turns", "quotes the reply", "forgets", "ends no turn", "raises", "computes with a control token"],
)
def test_a_template_that_cannot_be_continued_fails_with_the_reason(family, template, fault):
    report = check_template(family("qwen3", template))
    assert not report.exact
    assert "cannot guarantee" in report.lines[0]
    assert fault in "\n".join(report.lines[1:])


def test_a_template_that_moves_the_tools_is_reported(family):
    lines = "\n".join(check_template(family("mistral_nemo")).lines)
    assert "repeats them" in lines
    assert "rewrites earlier turns" in lines
