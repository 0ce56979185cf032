"""LoRA adapters beside the base weights, never merged into them. At most one is active."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from peft import LoraConfig, LoraModel, PeftConfig, PeftModel
from transformers import PreTrainedModel

# The other ways to start a LoRA, such as PiSSA, rewrite the base weights each time that it is loaded.
HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapters:
    def __init__(self, model: PreTrainedModel, folders: Mapping[str, str]) -> None:
        configs = {name: _read_config(name, folder) for name, folder in folders.items()}
        # PEFT uses an adapter's name as a module's, which may not hold a dot.
        self._names = {name: f"adapter{i}" for i, name in enumerate(folders)}
        first = next(iter(folders))
        peft = PeftModel(model, configs[first], self._names[first])
        for name, folder in folders.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")
                report = peft.load_adapter(folder, self._names[name], torch_device="cpu")
            if strays := [*report.missing_keys, *report.unexpected_keys]:
                raise ValueError(f"the adapter {name!r} does not fit the model at {strays[0]}")
        self._lora = cast(LoraModel, peft.eval().base_model)
        self._active: str | None = first

    def activate(self, name: str | None) -> None:
        if name == self._active:
            return
        if name is None:
            self._lora.disable_adapter_layers()
        else:
            self._lora.enable_adapter_layers()
            self._lora.set_adapter(self._names[name], inference_mode=True)
        self._active = name


def _read_config(name: str, folder: str) -> LoraConfig:
    if not (Path(folder) / "adapter_config.json").is_file():
        raise ValueError(f"the adapter {name!r} has no adapter_config.json in {folder}")
    config = PeftConfig.from_pretrained(folder)
    if not isinstance(config, LoraConfig) or config.alora_invocation_tokens:
        raise ValueError(f"the adapter {name!r} is not a LoRA that applies to every token")
    if config.bias != "none" or config.init_lora_weights not in HARMLESS_STARTS:
        raise ValueError(f"the adapter {name!r} would change the base weights, by its bias or init_lora_weights")
    return config
