import os

import pytest

from router.cli import main
from router.options import ServeOptions
from tests.harness import RouterProcess, user


@pytest.fixture(autouse=True)
def _log_left_alone(monkeypatch):
    """A command would bind the log to this test's stderr, which later tests find closed."""
    monkeypatch.setattr("router.logs.configure", lambda *_: None)


def test_each_flag_is_also_an_environment_variable(monkeypatch):
    monkeypatch.setenv("ROLLOUT_ROUTER_ENGINE", "http://127.0.0.1:1, http://127.0.0.1:2/")
    monkeypatch.setenv("ROLLOUT_ROUTER_IDLE_TIMEOUT", "5")
    monkeypatch.setenv("ROLLOUT_ROUTER_PORT", "1")
    options = ServeOptions(port="2")
    assert (options.engine, options.idle_timeout, options.port) == (["http://127.0.0.1:1", "http://127.0.0.1:2"], 5, 2)


def test_check_passes_the_default_model(model_dir, capsys):
    assert main(["check", "--model", str(model_dir)]) == 0
    assert "Reply format: hermes" in capsys.readouterr().out


def test_check_fails_a_template_that_cannot_be_continued(model_dir, tmp_path, capsys):
    template = tmp_path / "numbered.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ messages|length + 1 }} assistant\n{% endif %}"
    )
    assert main(["check", "--model", str(model_dir), "--chat-template", str(template)]) == 1
    assert "cannot" in capsys.readouterr().out


async def test_torch_is_not_imported_beside_sglang_even_where_it_is_installed(model_dir, fake, tmp_path):
    arguments = ["--model", model_dir, "--engine", fake.url, "--data-dir", tmp_path]
    async with RouterProcess(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as router:
        tools = [{"type": "function", "function": {"name": "now"}}]
        fake.replies.append('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>')
        assert (await (await router.session()).chat([user("Time?")], tools=tools))["tool_calls"]
    imported = {line.rpartition("|")[2].strip() for line in router.log.splitlines()}
    assert "fastapi" in imported
    assert "torch" not in imported
