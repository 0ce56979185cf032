"""Which experts a mixture-of-experts model really routes each token to, seen at the door of each layer's experts."""

import re
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from engines.protocol import Ints


class ExpertRecorder:
    def __init__(self, model: PreTrainedModel) -> None:
        self._layers: int = model.config.get_text_config().num_hidden_layers
        self._chosen: dict[int, Tensor] = {}
        for name, module in model.named_modules():
            if match := re.search(r"\.(\d+)\.(?:\w+\.)?experts$", name):
                module.register_forward_pre_hook(partial(self._record, int(match[1])))

    def collect(self, tokens: int) -> Ints:
        """The last pass's routing, as [tokens, layers, k]. Dense layers have zeros, and a dense model has k = 0."""
        k = max((chosen.shape[1] for chosen in self._chosen.values()), default=0)
        routing = np.zeros((tokens, self._layers, k), np.int32)
        if self._chosen:
            routing[:, list(self._chosen)] = torch.stack(list(self._chosen.values()), 1).cpu().numpy()
        return routing

    def _record(self, layer: int, module: torch.nn.Module, arguments: tuple[Tensor, ...]) -> None:
        # transformers calls experts with the hidden states, the chosen experts and their weights.
        if len(arguments) == 3 and not arguments[1].is_floating_point():
            self._chosen[layer] = arguments[1].flatten(0, -2)
