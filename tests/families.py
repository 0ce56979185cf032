"""Checkpoint folders for the chat templates that trl ships, on the default model's small vocabulary.

Each tokenizer gains its template's control tokens. The table says which of them end a reply and which are not special.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in TEMPLATES.glob("*.jinja") if not file.stem.endswith("_training"))

CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[^｜\s]+｜>|<(?:start|end)_of_\w+>')
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
GLM_TAGS = (*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
DEEPSEEK_TAGS = (
    *("<think>", "</think>", "<｜User｜>", "<｜Assistant｜>", "<｜tool▁sep｜>"),
    *(f"<｜tool▁{what}▁{edge}｜>" for what in ("calls", "call", "outputs", "output") for edge in ("begin", "end")),
)
MISTRAL_PAIRS = ("INST", "AVAILABLE_TOOLS", "TOOL_RESULTS", "SYSTEM_PROMPT", "MODEL_SETTINGS", "THINK")
MISTRAL = ("[TOOL_CALLS]", "[ARGS]", *(f"[{slash}{name}]" for name in MISTRAL_PAIRS for slash in ("", "/")))


class Family(NamedTuple):
    eos: tuple[str, ...]
    """The first is the tokenizer's `eos_token`; all are in the generation config."""
    bos: str | None = None
    plain: tuple[str, ...] = ()
    """Added tokens that are not special."""
    special: tuple[str, ...] = ()
    """Special tokens that `CONTROL` does not find in the template."""


CHATML = Family(("<|im_end|>", "<|endoftext|>"), plain=TAGS)
FAMILIES = {  # By the start of the template's name; the first match counts.
    "cohere": Family(("<|END_OF_TURN_TOKEN|>",), "<BOS_TOKEN>"),
    "deepseek": Family(("<｜end▁of▁sentence｜>",), "<｜begin▁of▁sentence｜>", DEEPSEEK_TAGS),
    ("gemma4", "diffusion_gemma"): Family(("<eos>", "<turn|>", "<|tool_response>"), "<bos>"),
    "gemma": Family(("<eos>", "<end_of_turn>"), "<bos>"),
    "glm": Family(("<|endoftext|>", "<|user|>", "<|observation|>"), None, GLM_TAGS, ("[gMASK]", "<sop>")),
    "gptoss": Family(("<|return|>", "<|endoftext|>", "<|call|>"), "<|startoftext|>", special=("<|constrain|>",)),
    ("idefics", "smolvlm"): Family(("<end_of_utterance>",), "<s>"),
    "inkling": Family(("<|content_model_end_sampling|>",)),
    "laguna": Family(("〈|EOS|〉", "</assistant>"), "〈|EOS|〉", (*TAGS[:4], "<assistant>", "</assistant>")),
    "lfm": Family(("<|im_end|>",), "<|startoftext|>", TAGS),
    "llama3": Family(("<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"), "<|begin_of_text|>", special=("<|python_tag|>",)),
    ("mistral_7b", "mistral_nemo", "mistral_large", "mistral_medium"): Family(("</s>",), "<s>", special=MISTRAL),
    ("mistral", "llava"): Family(("</s>",), "<s>"),
    "muse": Family(("<|eot|>", "<|end_of_text|>"), "<|begin_of_text|>"),
    ("phi3", "phi4_mini"): Family(("<|endoftext|>", "<|end|>"), "<s>", special=("<|user|>", "<|system|>")),
    "smollm2": Family(("<|im_end|>",), "<|im_start|>"),
    "tinyllama": Family(("</s>",), "<s>"),
    "minicpm": CHATML._replace(bos="<s>"),
}


def family_of(name):
    return next((family for start, family in FAMILIES.items() if name.startswith(start)), CHATML)


def template_of(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def family_checkpoint(name, folder, model_dir):
    """Writes a checkpoint without weights into `folder`, for the trl template `name`, and returns the folder."""
    family, template = family_of(name), template_of(name)
    found = [] if name == "tinyllama" else CONTROL.findall(template)  # TinyLlama's role tags are ordinary text.
    special = dict.fromkeys([*family.eos, *filter(None, [family.bos]), *family.special, *found])
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special if text not in family.plain])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in family.plain])
    eos = [tokenizer.token_to_id(text) for text in family.eos]
    config = json.loads((model_dir / "config.json").read_text())
    files = {
        "config.json": config | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": eos[0]},
        "generation_config.json": {"eos_token_id": eos},
        "tokenizer_config.json": {"bos_token": family.bos, "eos_token": family.eos[0]},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return folder
