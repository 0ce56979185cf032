"""Reading a checkpoint folder. A model comes back whole or not at all: no weight is ever left at a random value."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

# Settings that trainers change, and that leave the logits as they are.
INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "output_", "_token_id")
TRAINING = ("dropout", "pdrop", "loss", "initializer_range")

logging.disable_progress_bar()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def read_model(path: str | Path) -> PreTrainedModel:
    """In float32 on the CPU, with transformers' plain attention. Libraries raise all kinds of error for a bad file."""
    if not (Path(path) / "config.json").is_file():
        raise ValueError("it is not a folder with a config.json")
    model: PreTrainedModel
    model, report = AutoModelForCausalLM.from_pretrained(
        path,
        dtype=torch.float32,
        attn_implementation="eager",
        local_files_only=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {len(missing)} of its tensors, such as {missing[0]}")
    for name, tensor in weights_of(model).items():
        if not tensor.sum().isfinite():
            raise ValueError(f"its tensor {name} holds NaN or infinity")
    return model.requires_grad_(False)


def weights_of(model: PreTrainedModel) -> dict[str, Tensor]:
    """Every stored tensor, and tied ones once."""
    stored = model.state_dict().keys()
    return {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in stored}


def traits_of(model: PreTrainedModel) -> dict[str, object]:
    """All that two checkpoints must share for one's weights to stand in the other's place."""
    config: PreTrainedConfig = model.config.get_text_config()
    settings = {
        name: value
        for name, value in config.to_dict().items()
        if not any(word in name for word in INCIDENTAL + TRAINING)
    }
    return settings | {name: tuple(tensor.shape) for name, tensor in weights_of(model).items()}
