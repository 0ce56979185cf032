"""All that the router knows of the model: how to write its prompts, and how to read its replies."""

from dataclasses import dataclass
from pathlib import Path

from sessions.prompts.checkpoint import Checkpoint, read_checkpoint
from sessions.prompts.renderer import Renderer
from sessions.prompts.vocabulary import Vocabulary
from sessions.replies.formats import ReplyFormat, choose_format


@dataclass(frozen=True, slots=True)
class Model:
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    renderer: Renderer
    reply_format: ReplyFormat
    longest_token: int
    """No token stands for more characters than this."""


def load_model(
    name: str, *, chat_template: Path | None = None, reply_format: str | None = None, weights: bool = False
) -> Model:
    checkpoint = read_checkpoint(name, chat_template=chat_template, weights=weights)
    vocabulary = Vocabulary(checkpoint)
    renderer = Renderer(checkpoint, vocabulary)
    longest_token = max(map(len, vocabulary.tokenizer.get_vocab()))
    return Model(checkpoint, vocabulary, renderer, choose_format(checkpoint, renderer, reply_format), longest_token)
