"""How a template ends an assistant's turn, and so how the text that follows joins on to sampled tokens.

After the last thing that a reply says come its trailer (`</tool_call>`, say), which the model writes too, and then
either a closer (`<|im_end|>`) or at once the opener of the next turn (`<|user|>`). The model stops on either.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from sessions.messages import Frame, Message
from sessions.prompts import marks
from sessions.prompts.probes import WITH_TOOL, attempt, conversation, parallel_calls
from sessions.prompts.vocabulary import Vocabulary
from sessions.prompts.writer import Writer


@dataclass(frozen=True, slots=True)
class Endings:
    text_trailer: str
    call_trailer: str
    closers: tuple[str, ...]
    """As `Vocabulary.encode` reads them. Whichever stop token was sampled takes a closer's place."""
    stop_tokens: tuple[int, ...]
    reasoning_closer: int | None


@dataclass(frozen=True, slots=True)
class _Ending:
    trailer: str
    stop: int | None = None
    closer: int | None = None


def find_endings(writer: Writer, vocabulary: Vocabulary, known_stops: Sequence[int]) -> Endings:
    text = _text_ending(writer, vocabulary, known_stops)
    stops = [*known_stops, *([] if text.stop is None else [text.stop])]
    call = _call_ending(writer, vocabulary, stops, text) if writer.habits.native_tools else text
    stops += [] if call.stop is None else [call.stop]
    openers = {ending.stop for ending in (text, call) if ending.closer is None}
    closers = {text.closer, call.closer, *(() if text.closer is None else set(stops) - openers)}
    spelled = tuple(vocabulary.spell(token) for token in closers if token is not None and token in vocabulary.added)
    stop_tokens = tuple(dict.fromkeys(stops))
    return Endings(text.trailer, call.trailer, spelled, stop_tokens, _reasoning_closer(writer, vocabulary))


def _reasoning_closer(writer: Writer, vocabulary: Vocabulary) -> int | None:
    for question, reply in (conversation("user", "assistant"), conversation("user", "call")):
        reasoned = [question, replace(reply, reasoning=marks.place(2))]
        if added := _added(vocabulary, _between(writer, Frame(), reasoned, 2)):
            return added[0]
    return None


def _text_ending(writer: Writer, vocabulary: Vocabulary, stops: Sequence[int]) -> _Ending:
    chat = conversation("user", "assistant", "user")
    last = _between(writer, Frame(), chat[:2], 1)
    inner = _between(writer, Frame(), chat, 1)
    in_last, in_inner = _added(vocabulary, last), _added(vocabulary, inner)
    if shared := [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(in_last, in_inner, strict=False))]:
        # A template that always adds the generation prompt shares the next turn's opener too.
        always_prompts = attempt(writer, Frame(), chat[:2]).endswith(marks.place(1) + last)
        stop = next((token for token in shared if token in stops), shared[0 if always_prompts else -1])
        return _Ending(inner.partition(vocabulary.spell(stop))[0], stop, stop)
    if in_last and in_inner:
        # The last turn has a closer of its own, and that is the one that the model samples.
        return _Ending(inner.partition(vocabulary.spell(in_inner[0]))[0], in_last[0], in_inner[0])
    if in_inner:
        return _Ending(inner.partition(vocabulary.spell(in_inner[0]))[0], in_inner[0])
    return _Ending("")


def _call_ending(writer: Writer, vocabulary: Vocabulary, stops: Sequence[int], text: _Ending) -> _Ending:
    exchange = conversation("user", "call", "tool")
    last = _between(writer, WITH_TOOL, exchange[:2], 1)
    inner = _between(writer, WITH_TOOL, exchange, 1)
    single = writer.habits.single_calls
    amid_calls = [] if single else _added(vocabulary, _between(writer, WITH_TOOL, parallel_calls(), 1))
    amid_results = [] if single else _added(vocabulary, _between(writer, WITH_TOOL, parallel_calls(), 3))
    in_inner = _added(vocabulary, inner)
    in_last = _added(vocabulary, last)
    candidates = [token for token in in_inner if token in stops] or [
        token
        for token in in_inner[max(len(in_last) - 1, 0) :]
        if token in vocabulary.special_ids and token not in amid_calls
    ]
    if not candidates:
        return _Ending(last if inner.startswith(last) else "")
    stop = candidates[0]
    closes = stop == text.closer or (stop in in_last and stop not in amid_results)
    return _Ending(inner.partition(vocabulary.spell(stop))[0], stop, stop if closes else None)


def _between(writer: Writer, frame: Frame, messages: Sequence[Message], number: int) -> str:
    """What the template writes from one place to the next, or to the end."""
    text = attempt(writer, frame, messages, generation_prompt=False)
    return marks.PLACE.split(text.partition(marks.place(number))[2])[0]


def _added(vocabulary: Vocabulary, text: str) -> list[int]:
    """The added tokens in `text`, but for runs of whitespace, which some tokenizers add."""
    return [token for token in vocabulary.encode(text).tolist() if vocabulary.added.get(token, "").strip()]
