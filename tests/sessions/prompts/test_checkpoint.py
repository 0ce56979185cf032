import json
import os
import subprocess
import sys

import pytest
from huggingface_hub.utils import filter_repo_objects

from sessions.errors import Unusable
from sessions.prompts import checkpoint as module
from sessions.prompts.checkpoint import read_checkpoint
from tests.conftest import MODEL

SIZES = {"vocab_size": 1000, "max_position_embeddings": 100, "num_hidden_layers": 4}


def read(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return read_checkpoint(str(folder))


def test_the_default_model_is_read_from_the_cache_when_offline_and_without_torch(model_dir):
    program = f"""
import sys
from sessions.prompts import check, checkpoint, renderer, vocabulary
found = checkpoint.read_checkpoint({MODEL!r})
report = check.check_template(renderer.Renderer(found, vocabulary.Vocabulary(found)))
print(found.vocab_size, found.context_length, found.stop_tokens, found.experts, report.exact, "torch" in sys.modules)
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    run = subprocess.run([sys.executable, "-c", program], env=offline, capture_output=True, text=True, check=False)
    assert run.stdout == "49152 8192 (2,) None True False\n", run.stderr


def test_weights_are_downloaded_only_if_asked_and_only_as_safetensors(folder, monkeypatch):
    files = ["config.json", "model.safetensors", "consolidated.safetensors", "model.bin", "onnx/config.json"]
    fetched = []
    monkeypatch.setattr(
        module, "snapshot_download", lambda _, **rules: fetched.append([*filter_repo_objects(files, **rules)]) or folder
    )
    read_checkpoint("some/model")
    with pytest.raises(Unusable, match="no weights in safetensors"):
        read_checkpoint("some/model", weights=True)
    assert fetched == [["config.json"], ["config.json", "model.safetensors"]]


def test_a_model_that_is_nowhere_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in (str(tmp_path / "absent"), "nobody/no-such-model", "not a name"):
        with pytest.raises(Unusable, match=rf"\A[^\n]*{name}[^\n]*\Z"):
            read_checkpoint(name)


def test_stop_tokens_come_from_every_file(folder):
    config = {"eos_token_id": 5, "text_config": SIZES | {"eos_token_id": [6, 5000]}}
    tokenizer_config = {"eos_token": {"content": "<|im_end|>"}, "pad_token": None, "chat_template": "x"}
    found = read(folder, config=config, generation_config={"eos_token_id": [7, 5]}, tokenizer_config=tokenizer_config)
    assert found.stop_tokens == (7, 5, 6, 2)
    assert found.special_tokens == {"eos_token": "<|im_end|>"}


@pytest.mark.parametrize(
    ("extra", "field", "expected"),
    [
        ({"num_experts_per_tok": 8}, "experts", (4, 8)),
        ({"index_topk": 2048}, "indexer", (4, 2048)),
        ({"index_topk": 512, "compress_ratios": [0, 4, 128, 4]}, "indexer", (2, 512)),
        ({"time_step_limit": [0.0, float("inf")]}, "indexer", None),
        ({"rope_scaling": {"factor": 4.0}}, "context_length", 400),
        ({"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 25}}, "context_length", 100),
    ],
)
def test_shapes_are_read_as_sglang_reads_them(folder, extra, field, expected):
    assert getattr(read(folder, config=SIZES | extra), field) == expected


def test_sizes_that_a_config_leaves_to_its_architecture_are_found(folder):
    assert read(folder, config={"model_type": "gemma3", "text_config": {}}).vocab_size == 262208


def test_a_template_file_comes_before_the_tokenizers_config(folder):
    named = [{"name": "rag", "template": "other"}, {"name": "default", "template": "named"}]
    found = read(folder, tokenizer_config={"chat_template": named, "response_template": {"fields": {}}})
    assert (found.template, found.response_template) == ("named", {"fields": {}})
    (folder / "chat_template.jinja").write_text("file")
    assert read(folder).template == "file"


def test_a_template_with_a_byte_order_mark_and_crlf_reads_like_a_clean_one(folder, tmp_path):
    (tmp_path / "mine.jinja").write_bytes("\ufeffé\r\n{{ x }}\r\n".encode())
    assert read_checkpoint(str(folder), chat_template=tmp_path / "mine.jinja").template == "é\n{{ x }}\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, r"has no tokenizer\.json"),
        ("config.json", None, r"has no config\.json"),
        ("tokenizer_config.json", None, "has no chat template"),
        ("tokenizer.json", b"{", r"tokenizer\.json is broken"),
        ("config.json", b'{"vocab_size": []}', r"config\.json is broken.*vocab_size"),
        ("chat_template.jinja", b"\n{% if %}", "broken at line 2"),
        ("chat_template.jinja", b"\xff\xfe", "as UTF-8"),
    ],
)
def test_a_missing_or_broken_file_is_one_line(folder, name, content, cause):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    with pytest.raises(Unusable, match=cause) as caught:
        read(folder)
    assert "\n" not in str(caught.value)


def test_a_template_file_that_is_absent_is_named(folder, tmp_path):
    with pytest.raises(Unusable, match=r"absent\.jinja"):
        read_checkpoint(str(folder), chat_template=tmp_path / "absent.jinja")
