"""What an agent is told of its turns: the same for a fresh call and for a retry that is answered from the store."""

from collections.abc import Sequence

from router.dialects.protocol import Choice, Completion, Logprob, Step
from sessions.prompts.vocabulary import Vocabulary
from sessions.replies.reader import Delta
from sessions.turns import Floats, Ints, TopLogprobs, Turn

# OpenAI's figure for a token that is as good as impossible.
_LOWEST_LOGPROB = -9999.0


def completion_of(turns: Sequence[Turn], vocabulary: Vocabulary, *, logprobs: bool) -> Completion:
    choices = [
        Choice(
            message=turn.exchange.reply,
            finish_reason=turn.exchange.finish_reason,
            matched_stop=turn.exchange.matched_stop,
            completion_tokens=len(turn.sampled),
            logprobs=spell_out(vocabulary, turn.sampled, turn.logprobs, turn.exchange.top_logprobs)
            if logprobs
            else None,
        )
        for turn in turns
    ]
    first = turns[0].exchange
    return Completion(
        call=first.call, choices=choices, prompt_tokens=first.prompt_tokens, cached_tokens=first.cached_tokens
    )


def steps_of(completion: Completion) -> list[Step]:
    steps = []
    for index, choice in enumerate(completion.choices):
        message = choice.message
        deltas = [Delta(reasoning=message.reasoning), Delta(content=message.content)]
        deltas = [delta for delta in deltas if delta.reasoning or delta.content]
        steps.append(Step(index, deltas + [Delta(tool_call=call) for call in message.tool_calls], choice.logprobs))
    return steps


def spell_out(vocabulary: Vocabulary, tokens: Ints, logprobs: Floats, top: TopLogprobs | None) -> list[Logprob]:
    def entry(token: int, logprob: float, alternatives: list[Logprob] | None = None) -> Logprob:
        data = vocabulary.token_bytes(token)
        return Logprob(data.decode(errors="replace"), max(logprob, _LOWEST_LOGPROB), tuple(data), alternatives)

    return [
        entry(token, logprob, [entry(*pair) for pair in top[index]] if top else [])
        for index, (token, logprob) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    ]
