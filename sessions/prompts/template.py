"""A chat template whose control tokens come out as marks, so that they differ from any text that it was given."""

import re
from collections.abc import Sequence
from typing import Any

from sessions.errors import Invalid
from sessions.messages import JsonObject
from sessions.prompts import marks
from sessions.prompts.checkpoint import Checkpoint
from sessions.prompts.jinja import FUNCTIONS, compile_template
from sessions.prompts.vocabulary import Vocabulary, any_of


class Template:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, *, marked: bool = True) -> None:
        mark = vocabulary.mark if marked else str
        self._vocabulary = vocabulary
        self._compiled = compile_template(checkpoint.template, mark)
        self._tokens = {name: mark(text) for name, text in checkpoint.special_tokens.items()}
        self._reserved = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
        self._reserved.update(self._tokens, FUNCTIONS)
        self._assembled: re.Pattern[str] | None = None
        self._beginnings = any_of([])

    def learn_assembled_tokens(self, sample: str) -> None:
        """Trusts the control tokens that a render of harmless messages holds unmarked, as from `'<|' + role + '|>'`.

        From then on, a request's text is wedged apart wherever one of them could begin.
        """
        texts = {self._vocabulary.added[int(token)] for token in marks.CONTROL.findall(self._vocabulary.mark(sample))}
        if texts := {text for text in texts if text in sample}:
            self._assembled = any_of(texts)
            starts = {rf"{re.escape(text[0])}(?={re.escape(text[1:2])}|\s*\Z)" for text in texts}
            self._beginnings = re.compile("|".join(starts))

    def check_arguments(self, arguments: JsonObject) -> None:
        if taken := self._reserved.intersection(arguments):
            raise Invalid(
                f"chat_template_kwargs cannot set {', '.join(sorted(taken))}: the router does.",
                param="chat_template_kwargs",
            )

    def render(
        self, messages: Sequence[JsonObject], tools: Sequence[JsonObject], arguments: JsonObject, generation: bool
    ) -> str:
        self.check_arguments(arguments)
        given = {"documents": None, **arguments, "messages": messages, "tools": tools or None}
        try:
            given = self._wedged(given) if self._assembled else given
            text = self._compiled.render(given, add_generation_prompt=generation, **self._tokens)
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = self._vocabulary.unmark(str(error)).replace(marks.WEDGE, "")
            raise Invalid(
                f"The model's chat template refuses this request: {marks.STRAY.sub('...', cause) or repr(error)}",
                param="messages",
            ) from error
        if self._assembled:
            return self._assembled.sub(lambda match: self._vocabulary.mark(match[0]), text).replace(marks.WEDGE, "")
        return text

    def _wedged(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._beginnings.sub(rf"\g<0>{marks.WEDGE}", value)
        if isinstance(value, dict):
            return {self._wedged(key): self._wedged(item) for key, item in value.items()}
        return [self._wedged(item) for item in value] if isinstance(value, list | tuple) else value
