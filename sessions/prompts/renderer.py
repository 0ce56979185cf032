"""Messages to tokens. A branch is rendered whole once; after that only what is new is rendered and tokenized.

To continue a branch, the template is given a short stand-in for the history, whose last reply is a place mark. What it
writes after the mark is what it would write after the real reply; `check` tests that. Nothing changes after start-up,
so any thread may call.
"""

from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from sessions.errors import Invalid, Unusable
from sessions.messages import Frame, Message, ToolCall
from sessions.prompts import marks
from sessions.prompts.checkpoint import Checkpoint
from sessions.prompts.encoder import Tokens
from sessions.prompts.endings import find_endings
from sessions.prompts.forms import call_id_form
from sessions.prompts.order import arrange
from sessions.prompts.probes import CALL_ID, TOOL, WITH_TOOL, attempt, conversation, find_habits, placed_call
from sessions.prompts.template import Template
from sessions.prompts.vocabulary import Vocabulary
from sessions.prompts.writer import Writer

_REPLY = marks.place(1)
_QUESTION = Message("user", "?")
_TEXT_REPLY = Message("assistant", _REPLY)
_EARLIER_EXCHANGE = (
    Message("assistant", tool_calls=(ToolCall(CALL_ID, TOOL.name, "{}"),)),
    Message("tool", "?", tool_call_id=CALL_ID),
)


class Renderer:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        template = Template(checkpoint, vocabulary)
        self.vocabulary = vocabulary
        self.check_arguments = template.check_arguments
        self.habits = find_habits(template)
        self._writer = Writer(template, self.habits)
        self._plain_writer = Writer(Template(checkpoint, vocabulary, marked=False), self.habits)
        every_kind = conversation("system", "user", "call", "tool", "assistant", "system", "user")
        template.learn_assembled_tokens(attempt(self._writer, WITH_TOOL, every_kind))
        try:
            self._endings = find_endings(self._writer, vocabulary, checkpoint.stop_tokens)
        except Invalid as error:
            raise Unusable(str(error)) from error
        self.stop_tokens = self._endings.stop_tokens
        self.native_tools = self.habits.native_tools
        self.repeats_tools = self._repeats_tools()
        """The template writes the tools' definitions again in later turns."""
        self._remembers_results = self.native_tools and self._treats_first_result_apart()

    def render(self, frame: Frame, messages: Sequence[Message], *, generation_prompt: bool) -> str:
        """A full render by the untouched template. Control tokens and text that spells them look alike in it."""
        return self.vocabulary.unmark(self._plain_writer.write(frame, messages, generation_prompt=generation_prompt))

    def opening(self, frame: Frame, messages: Sequence[Message]) -> Tokens:
        """A branch's first prompt."""
        return self.vocabulary.encode(self._writer.write(frame, messages))

    def continuation(
        self, frame: Frame, history: Sequence[Message], reply_tokens: Tokens, messages: Sequence[Message]
    ) -> Tokens:
        """The tokens between a stored reply, with which `history` ends, and the reply to `messages`."""
        # The tools are a stand-in too, unless the template may list them again, as some do in every system turn.
        if frame.tools and not (self.repeats_tools or any(message.role == "system" for message in messages)):
            frame = Frame(WITH_TOOL.tools, frame.template_kwargs)
        reply = self._stand_in_reply(history[-1], messages)
        text = self._writer.write(frame, [*self._stand_in_history(history), reply, *messages])
        _, found, tail = text.partition(_REPLY)
        trailer = self._trailer(reply)
        if not found or _REPLY in tail or (reply.tool_calls and not tail.startswith(trailer)):
            raise Invalid("The model's chat template cannot continue a conversation with these template arguments.")
        trailer = trailer if tail.startswith(trailer) else ""
        rest = tail[len(trailer) :]
        if (closer := self._unclosed_reasoning(history[-1], reply_tokens)) and not tail.startswith(closer):
            trailer = closer + trailer
        last = int(reply_tokens[-1]) if len(reply_tokens) else -1
        return self._join(last, trailer, rest, is_whole=bool(history[-1].tool_calls and self.native_tools))

    def dropped_reasoning(self, frame: Frame, messages: Sequence[Message]) -> frozenset[int]:
        """The indexes of the messages whose reasoning a full render leaves out."""
        reasoned = frozenset(index for index, message in enumerate(messages) if message.reasoning)
        if not reasoned:
            return reasoned
        placed = [replace(m, reasoning=marks.place(i)) if m.reasoning else m for i, m in enumerate(messages)]
        return reasoned.difference(map(int, marks.PLACE.findall(self._writer.write(frame, placed))))

    def _stand_in_history(self, history: Sequence[Message]) -> list[Message]:
        # The system prompt is the real one, since templates read switches such as /no_think from it.
        stand_in = [*takewhile(lambda message: message.role == "system", history), _QUESTION]
        if self._remembers_results and any(message.role == "tool" for message in history):
            stand_in += _EARLIER_EXCHANGE
        return stand_in

    def _stand_in_reply(self, reply: Message, messages: Sequence[Message]) -> Message:
        """Ends on the place mark. It has the reply's calls, since templates match results to them."""
        if not (self.native_tools and reply.tool_calls):
            return _TEXT_REPLY
        *others, last = reply.tool_calls[-1:] if self.habits.single_calls else reply.tool_calls
        calls = (*(ToolCall(call.id, call.name, "{}") for call in others), placed_call(1, last.id, last.name))
        stand_in = Message("assistant", tool_calls=calls)
        is_answered = messages and messages[0].role == "tool"
        if is_answered or arrange([_QUESTION, stand_in, *messages[:1]], self.habits)[1].tool_calls:
            return stand_in
        return _TEXT_REPLY

    def _trailer(self, reply: Message) -> str:
        if not reply.tool_calls:
            return self._endings.text_trailer
        call = reply.tool_calls[-1]
        trailer = self._endings.call_trailer.replace(TOOL.name, call.name)
        return trailer.replace(CALL_ID, call_id_form(call.id, self.habits))

    def _unclosed_reasoning(self, reply: Message, tokens: Tokens) -> str:
        """What closes the reasoning, if the reply ended in the middle of it."""
        closer = self._endings.reasoning_closer
        if closer is None or reply.content or reply.tool_calls or not reply.reasoning or closer in tokens:
            return ""
        return self.vocabulary.spell(closer)

    def _join(self, last: int, trailer: str, rest: str, *, is_whole: bool) -> Tokens:
        """Encodes what a reply that ended on `last` still lacks of its trailer, and the rest."""
        spelled = self.vocabulary.spell(last) if self.vocabulary.added.get(last, "").strip() else ""
        if spelled and rest.startswith(spelled):
            rest = rest[len(spelled) :]
        elif last in self.stop_tokens:
            rest = rest.removeprefix(next((text for text in self._endings.closers if rest.startswith(text)), ""))
        elif spelled and spelled in trailer:
            rest = trailer.rpartition(spelled)[2] + rest
        elif not is_whole:
            rest = trailer + rest
        # A tokenizer treats text after an added token unlike the start of a text, so that token is encoded along.
        tokens = self.vocabulary.encode(spelled + rest)
        if not spelled:
            return tokens
        return tokens[1:] if tokens[0] == last else self.vocabulary.encode(rest)

    def _tail(self, frame: Frame, messages: Sequence[Message]) -> str:
        return attempt(self._writer, frame, messages).partition(_REPLY)[2]

    def _repeats_tools(self) -> bool:
        other = Frame((TOOL, replace(TOOL, name="other")))
        chats = (conversation("user", "assistant", "user"), conversation("user", "call", "tool"))
        return any(self._tail(WITH_TOOL, chat) != self._tail(other, chat) for chat in chats)

    def _treats_first_result_apart(self) -> bool:
        question, *exchange = conversation("user", "call", "tool")
        first, second = [question, *exchange], [question, *_EARLIER_EXCHANGE, *exchange]
        return self._tail(WITH_TOOL, first) != self._tail(WITH_TOOL, second)
