"""Reading a checkpoint folder. A model comes back whole or not at all: no weight is ever left at a random value."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

# Settings that trainers change, and that leave the logits as they are.
INCIDENTAL = re.compile(
    r"_name_or_path|architectures|dtype|.*_version|use_cache|initializer_range|output_(attentions|.*_states|.*_logits)"
    r"|.*_token_id|.*dropout.*|.*_pdrop|.*loss.*"
)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    settings: dict[str, object]
    weights: dict[str, Tensor]
    """The model's own tensors, not copies. Tied ones appear once."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Checkpoint":
        settings = model.config.get_text_config().to_dict()
        stored = model.state_dict().keys()
        return cls(
            {name: value for name, value in settings.items() if not INCIDENTAL.fullmatch(name)},
            {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in stored},
        )

    def check_replacement(self, other: "Checkpoint") -> None:
        # A setting that only one of them has is unknown to the architecture.
        pairs = {name: (value, other.settings.get(name, value)) for name, value in self.settings.items()}
        pairs |= {name: (self._shape(name), other._shape(name)) for name in self.weights | other.weights}
        for name, (ours, theirs) in pairs.items():
            if ours != theirs:
                raise ValueError(f"its {name} is {theirs}, and the served model's is {ours}")

    def _shape(self, name: str) -> object:
        return list(self.weights[name].shape) if name in self.weights else "absent"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def read_model(path: str | Path) -> PreTrainedModel:
    """In float32 on the CPU, with transformers' plain attention. Libraries raise all kinds of error for a bad file."""
    if not (Path(path) / "config.json").is_file():
        raise ValueError("it is not a folder with a config.json")
    with _quiet():
        loaded = AutoModelForCausalLM.from_pretrained(
            path,
            dtype=torch.float32,
            attn_implementation="eager",
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = cast(tuple[PreTrainedModel, dict[str, set[str]]], loaded)
    if missing := report["missing_keys"]:
        raise ValueError(f"it lacks {len(missing)} of its tensors, such as {min(missing)}")
    if misshapen := report["mismatched_keys"]:
        raise ValueError(f"its tensor {min(misshapen)[0]} does not have the shape that its config.json gives")
    for name, tensor in model.named_parameters():
        if not tensor.detach().sum().isfinite():
            raise ValueError(f"its tensor {name} holds NaN or infinity")
    return model.requires_grad_(False)


@contextmanager
def _quiet() -> Iterator[None]:
    """No progress bar at every weight update, and no table beside the one line that says what is wrong."""
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
