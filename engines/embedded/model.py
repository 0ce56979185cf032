"""A causal LM of transformers, in float32, that computes chunks of many sequences in one pass.

A model is served only after its batched, cached logprobs have matched its own plain forward pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from engines.embedded.attention import IMPLEMENTATION, Batch, Chunk, Pass, Survey, current_pass
from engines.embedded.checkpoint import Checkpoint, first_line, read_model
from engines.embedded.experts import ExpertRecorder
from engines.embedded.memory import Row, Slab
from engines.protocol import Floats, Ints

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
TOLERANCE = 1e-3
PROBE_TOKENS = 12


@dataclass(frozen=True, slots=True)
class Output:
    logits: Floats | None
    """For the token after the chunk, if they were wanted."""
    experts: Ints


class Model:
    def __init__(self, path: str | Path, device: torch.device, adapters: Mapping[str, str]) -> None:
        self._model = model = read_model(path)
        config = model.config.get_text_config()
        _check_architecture(model)
        self.device = device
        self.vocabulary: int = config.vocab_size
        self.context_length = _context_length(config)
        self.eos_tokens = _eos_tokens(model)
        for tensor in Checkpoint.of(model).weights.values():
            # Weights come mapped from their file, which a trainer may write again.
            tensor.data = tensor.data.to(device, copy=True)
        torch.nn.Module.to(model, device)
        self._served = Checkpoint.of(model)
        self._experts = ExpertRecorder(model)
        self._activate: Callable[[str | None], None] = lambda adapter: None
        self._adopt_attention()
        if adapters:
            from engines.embedded.adapters import Adapters

            self._activate = Adapters(model, adapters).activate

    @torch.inference_mode()
    def compute(self, chunks: list[Chunk], adapter: str | None = None) -> dict[Chunk, Output]:
        """Add each chunk's keys and values to its row."""
        self._activate(adapter)
        batch = Batch(chunks, self.device)
        tokens = np.concatenate([chunk.tokens for chunk in batch.chunks])
        positions = np.concatenate([chunk.start + np.arange(len(chunk.tokens)) for chunk in batch.chunks])
        ends = np.cumsum([len(chunk.tokens) for chunk in batch.chunks])
        wanted = ends[[chunk.wants_logits for chunk in batch.chunks]] - 1
        logits = iter(self._forward(batch, *map(torch.from_numpy, (tokens, positions, wanted))).cpu().numpy())
        experts = np.split(self._experts.collect(len(tokens)), ends[:-1])
        return {
            chunk: Output(next(logits) if chunk.wants_logits else None, routing.copy())
            for chunk, routing in zip(batch.chunks, experts, strict=True)
        }

    def read_replacement(self, path: str) -> Checkpoint:
        checkpoint = Checkpoint.of(read_model(path))
        self._served.check_replacement(checkpoint)
        return checkpoint

    @torch.no_grad()
    def replace_weights(self, checkpoint: Checkpoint) -> None:
        for name, tensor in self._served.weights.items():
            tensor.copy_(checkpoint.weights[name])

    def _forward(self, running: Pass, tokens: Tensor, positions: Tensor, wanted: Tensor) -> Tensor:
        reset = current_pass.set(running)
        try:
            logits: Tensor = self._model(
                input_ids=tokens[None].to(self.device, torch.long),
                position_ids=positions[None].to(self.device),
                # Without one, transformers would look for packed sequences and mask by index instead of position.
                attention_mask=torch.ones(1, len(tokens), dtype=torch.bool, device=self.device),
                logits_to_keep=wanted.to(self.device),
                use_cache=False,
            ).logits
        finally:
            current_pass.reset(reset)
        return logits[0]

    @torch.inference_mode()
    def _adopt_attention(self) -> None:
        texts = np.random.default_rng(0).integers(self.vocabulary, size=(2, PROBE_TOKENS), dtype=np.int32)
        plain = self._model(input_ids=torch.tensor(texts, device=self.device).long(), use_cache=False).logits[:, -1]
        self._model.set_attn_implementation(IMPLEMENTATION)
        try:
            survey, zero = Survey(), torch.zeros(1, dtype=torch.long)
            self._forward(survey, zero, zero, zero)
            self.layout = survey.layout
            self.routes = self._experts.collect(1).size > 0
            batched = self._probe(texts)
        except Exception as error:
            raise ValueError(f"its attention cannot be batched: {first_line(error)}") from error
        gap = float((batched.log_softmax(-1) - plain.cpu().log_softmax(-1)).abs().max())
        if not gap < TOLERANCE:
            raise ValueError(f"batching changes its logprobs by {gap:.2g}, so its samples would not replay")

    def _probe(self, texts: Ints) -> Tensor:
        """The logits after each text, computed side by side in two uneven chunks and one last token."""
        slab = Slab(self.layout, len(texts), PROBE_TOKENS, self.device)
        for plane in slab.planes:
            plane.zero_()
        cuts = [(0, 3 + i, PROBE_TOKENS - 1, PROBE_TOKENS) for i in range(len(texts))]
        for step in range(3):
            chunks = [
                Chunk(Row(slab, i), cut[step], texts[i, cut[step] : cut[step + 1]], wants_logits=step > 0)
                for i, cut in enumerate(cuts)
            ]
            outputs = self.compute(chunks)
        return torch.tensor(np.array([outputs[chunk].logits for chunk in chunks]))


def _check_architecture(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS:
        raise ValueError(f"it has {min(others)} layers, and only attention over a KV cache is supported")
    if not model._can_set_attn_implementation():
        raise ValueError(f"{type(model).__name__} does not use transformers' attention interface")


def _context_length(config: PreTrainedConfig) -> int:
    """As far as a token's logits depend on nothing but the tokens before it."""
    lengths: list[int] = [config.max_position_embeddings]
    rope = getattr(config, "rope_parameters", None) or {}
    # LongRoPE turns every position differently once the longest in the pass is beyond this.
    lengths += [
        part["original_max_position_embeddings"]
        for part in (rope, *rope.values())
        if isinstance(part, dict) and part.get("rope_type") == "longrope"
    ]
    # From here on Llama 4 scales a query by its index in the pass, which is not its position.
    if getattr(config, "attn_temperature_tuning", False):
        lengths.append(config.floor_scale - 1)
    return min(lengths)


def _eos_tokens(model: PreTrainedModel) -> frozenset[int]:
    named = [getattr(source, "eos_token_id", None) for source in (model.config, model.generation_config)]
    return frozenset(int(token) for tokens in named if tokens is not None for token in np.atleast_1d(tokens))
