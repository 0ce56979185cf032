"""LoRA adapters beside the base weights, never merged into them. At most one is active."""

from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedModel


class Adapters:
    def __init__(self, model: PreTrainedModel, folders: Mapping[str, str]) -> None:
        from peft import PeftModel

        # PEFT uses an adapter's name as a module's, which may not hold a dot.
        self._names = {name: f"adapter{i}" for i, name in enumerate(folders)}
        for name, folder in folders.items():
            _check(name, folder)
        first, *others = folders
        self._peft = PeftModel.from_pretrained(model, folders[first], self._names[first])
        for name in others:
            self._peft.load_adapter(folders[name], self._names[name])
        self._peft.eval()
        self._active: str | None = first

    def activate(self, name: str | None) -> None:
        if name == self._active:
            return
        if name is None:
            self._peft.base_model.disable_adapter_layers()
        else:
            self._peft.base_model.enable_adapter_layers()
            self._peft.set_adapter(self._names[name], inference_mode=True)
        self._active = name


def _check(name: str, folder: str) -> None:
    from peft import LoraConfig, PeftConfig

    if not (Path(folder) / "adapter_config.json").is_file():
        raise ValueError(f"the adapter {name!r} has no adapter_config.json in {folder}")
    config = PeftConfig.from_pretrained(folder)
    if not isinstance(config, LoraConfig) or config.bias != "none" or config.alora_invocation_tokens:
        raise ValueError(f"the adapter {name!r} is not a LoRA that applies to every token and leaves the biases alone")
