"""What the router needs to know of a model, read from its files as data. None of the checkpoint's code is run."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError
from msgspec import Struct

from sessions.errors import Unusable
from sessions.messages import JsonObject
from sessions.prompts.jinja import parse

T = TypeVar("T")

_UNUSED = ["*/*", "consolidated*"]
"""Exports to other formats, and second copies of the weights."""
_COMPLETE_CONFIG = """
import sys, transformers
print(transformers.AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=False).to_json_string(use_diff=False))
"""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    path: Path
    template: str
    special_tokens: dict[str, str]
    """`bos_token` and the like, as the template reads them."""
    stop_tokens: tuple[int, ...]
    vocab_size: int
    """Rows of the embedding, which may be more than the tokenizer has tokens."""
    context_length: int
    response_template: JsonObject | None
    experts: tuple[int, int] | None
    """Layers and experts a token, as SGLang shapes `routed_experts`."""
    indexer: tuple[int, int] | None
    """Layers and positions a token, as SGLang shapes `indexer_topk`."""


class _Rope(Struct):
    factor: float | None = None
    rope_type: str | None = None
    original_max_position_embeddings: int | None = None


class _Generation(Struct):
    eos_token_id: int | list[int] | None = None

    @property
    def stop_tokens(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class _Config(_Generation):
    text_config: "_Config | None" = None
    llm_config: "_Config | None" = None
    vocab_size: int | None = None
    max_sequence_length: int | None = None
    seq_length: int | None = None
    max_seq_len: int | None = None
    model_max_length: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    num_hidden_layers: int = 0
    num_experts_per_tok: int | None = None
    index_topk: int | None = None
    num_indexer_layers: int | None = None
    compress_ratios: list[int] | None = None

    @property
    def text(self) -> "_Config":
        return self.text_config or self.llm_config or self

    @property
    def has_sizes(self) -> bool:
        return bool(self.text.vocab_size and self.text.context_length)

    @property
    def context_length(self) -> int:
        """By SGLang's rule. 0 if the config does not say."""
        stated = self.max_sequence_length or self.seq_length or self.max_seq_len or self.model_max_length
        length = stated or self.max_position_embeddings or self.n_positions or 0
        rope = self.rope_scaling or self.rope_parameters or _Rope()
        already_scaled = rope.original_max_position_embeddings or rope.rope_type == "llama3"
        return length if already_scaled else int(length * (rope.factor or 1))

    @property
    def experts(self) -> tuple[int, int] | None:
        return (self.num_hidden_layers, self.num_experts_per_tok) if self.num_experts_per_tok else None

    @property
    def indexer(self) -> tuple[int, int] | None:
        layers = self.compress_ratios.count(4) if self.compress_ratios else self.num_indexer_layers
        layers = self.num_hidden_layers if layers is None else layers
        return (layers, self.index_topk) if layers and self.index_topk else None


class _Token(Struct):
    content: str
    id: int = -1


class _TokenizerFile(Struct):
    added_tokens: list[_Token] = []


class _NamedTemplate(Struct):
    name: str
    template: str


class _Templates(Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    response_template: JsonObject | None = None


def read_checkpoint(name_or_dir: str, *, chat_template: Path | None = None, weights: bool = False) -> Checkpoint:
    path = _locate(name_or_dir, weights)
    for name in ("config.json", "tokenizer.json"):
        if not (path / name).is_file():
            raise Unusable(f"The model {name_or_dir} has no {name}; the router needs one.")
    if weights and not any(path.glob("*.safetensors")):
        raise Unusable(f"The model {name_or_dir} has no weights in safetensors files.")
    config = _read_config(path)
    special_tokens = _special_tokens(path)
    return Checkpoint(
        name=name_or_dir,
        path=path,
        template=_template(name_or_dir, path, chat_template),
        special_tokens=special_tokens,
        stop_tokens=_stop_tokens(path, config, special_tokens.get("eos_token")),
        vocab_size=config.text.vocab_size or 0,
        context_length=config.text.context_length,
        response_template=_read(path / "tokenizer_config.json", _Templates).response_template,
        experts=config.text.experts,
        indexer=config.text.indexer,
    )


def _locate(name_or_dir: str, weights: bool) -> Path:
    if (folder := Path(name_or_dir).expanduser()).is_dir():
        return folder
    if name_or_dir.startswith(("/", ".", "~")):
        raise Unusable(f"The model folder {name_or_dir} does not exist.")
    patterns = ["*.json", "*.jinja", *(["*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(name_or_dir, allow_patterns=patterns, ignore_patterns=_UNUSED))
    except RepositoryNotFoundError as error:
        raise Unusable(
            f"The model {name_or_dir} is not a folder, and Hugging Face has none by that name that you may read. "
            "Check the name; for a private or gated model, set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub lets its HTTP client's errors through, and its versions differ in the client.
        cause = str(error).strip().partition("\n")[0]
        raise Unusable(f"The model {name_or_dir} is not a folder, and could not be downloaded: {cause}") from error


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Unusable(f"Cannot read {file} as UTF-8 text: {error}") from error


def _read(file: Path, shape: type[T]) -> T:
    """A file that is absent reads as an empty one."""
    try:
        # Python's own parser, since configs hold Infinity.
        return msgspec.convert(json.loads(_read_text(file)) if file.exists() else {}, shape, strict=False)
    except (json.JSONDecodeError, msgspec.ValidationError) as error:
        raise Unusable(f"{file} is broken: {error}") from error


def _read_config(path: Path) -> _Config:
    config = _read(path / "config.json", _Config)
    if not config.has_sizes:
        # It leans on its architecture's defaults. transformers knows them, but imports torch on the way.
        run = subprocess.run([sys.executable, "-P", "-c", _COMPLETE_CONFIG, path], capture_output=True, check=False)
        config = config if run.returncode else msgspec.convert(json.loads(run.stdout), _Config, strict=False)
    if not config.has_sizes:
        raise Unusable(f"{path / 'config.json'} must state vocab_size and max_position_embeddings; add them.")
    return config


def _special_tokens(path: Path) -> dict[str, str]:
    files = [_read(path / name, JsonObject) for name in ("special_tokens_map.json", "tokenizer_config.json")]
    values = {name: value for file in files for name, value in file.items() if name.endswith("_token") and value}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in values.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _stop_tokens(path: Path, config: _Config, eos_token: str | None) -> tuple[int, ...]:
    generation = _read(path / "generation_config.json", _Generation)
    added = _read(path / "tokenizer.json", _TokenizerFile).added_tokens
    named = [token.id for token in added if token.content == eos_token]
    ids = dict.fromkeys([*generation.stop_tokens, *config.stop_tokens, *config.text.stop_tokens, *named])
    return tuple(token for token in ids if 0 <= token < (config.text.vocab_size or 0))


def _template(name: str, path: Path, override: Path | None) -> str:
    file = override or path / "chat_template.jinja"
    source = _read_text(file) if override or file.exists() else _embedded_template(path)
    if not source.strip():
        lack = f"{override} is empty" if override else f"The model {name} has no chat template"
        raise Unusable(f"{lack}; give a Jinja chat template with --chat-template.")
    parse(source)
    return source


def _embedded_template(path: Path) -> str:
    for name in ("tokenizer_config.json", "chat_template.json"):
        match _read(path / name, _Templates).chat_template:
            case str(source):
                return source
            case list(named):
                return next((entry.template for entry in named if entry.name == "default"), "")
    return ""
