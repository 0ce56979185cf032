"""Random checkpoints that load in a moment, with the default model's tokenizer, template and vocabulary size."""

import json
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

HIDDEN = 32
COMMON = {
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    # Large enough for every token of the context, and its position, to move the logprobs.
    "initializer_range": 0.2,
}
KINDS = {
    "llama": {"model_type": "llama"},
    # Three layers, of which the first is dense; 2 of 8 experts for each token.
    "moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [0],
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "sliding": {"model_type": "mistral", "sliding_window": 8},
    "softcap": {"model_type": "gemma2", "head_dim": 8, "sliding_window": 8, "attn_logit_softcapping": 0.5},
    "sinks": {
        "model_type": "gpt_oss",
        "head_dim": 8,
        "sliding_window": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "latent": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 16,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "gpt2": {"model_type": "gpt2"},
    "convolution": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
}


def save_tiny_model(folder, model_dir, *, seed=0, kind="llama", **overrides):
    """Write a checkpoint whose nucleus at `top_p` 0.9 is a handful of tokens. `overrides` go to its config."""
    folder, model_dir = Path(folder), Path(model_dir)
    default = json.loads((model_dir / "config.json").read_text())
    vocabulary = {key: default[key] for key in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")}
    config = AutoConfig.for_model(**COMMON | vocabulary | KINDS[kind] | overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        head = model.get_output_embeddings().weight.normal_(std=6 / HIDDEN**0.5)
        # EOS is so unlikely that a reply runs to its limit, unless a bias or a grammar ends it.
        head[config.eos_token_id] = 0
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(model_dir / name, folder / name)
    return folder
