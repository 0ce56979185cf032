import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from engines.embedded.sequence import Ending
from engines.errors import Rejected, Unreachable
from tests.engines.embedded.replies import EOS, answer, ask, assert_replays, join, prompt


def tag(structure):
    return json.dumps({"type": "structural_tag", "format": structure})


async def test_a_stream_adds_up_to_the_one_piece(engine):
    fields = {"temperature": 0, "top_logprobs": 3}
    [whole] = [piece async for piece in engine.generate(ask(prompt(9), **fields))]
    pieces = [piece async for piece in engine.generate(ask(prompt(9), stream=True, **fields))]
    assert len(pieces) == 8
    assert list(join(pieces).tokens) == list(whole.tokens) == [top[0][0] for top in whole.top_logprobs]
    np.testing.assert_allclose([piece.top_logprobs[0] for piece in pieces], whole.top_logprobs, atol=1e-3)


@pytest.mark.parametrize(("token", "stop_tokens"), [(EOS, ()), (77, (77,))])
async def test_a_stop_token_is_kept_and_counts_as_stop_on_the_last_place(engine, token, stop_tokens):
    reply = await answer(engine, ask(prompt(4), max_new_tokens=1, logit_bias={token: 100}, stop_tokens=stop_tokens))
    assert (list(reply.tokens), reply.finish) == ([token], "stop")


async def test_a_reply_ends_with_the_token_that_completes_a_stop_string(engine, tokenizer):
    hello = tokenizer.token_to_id("hello")
    reply = await answer(engine, ask([hello], logit_bias={hello: 100}, stop=("never", "lohe")))
    assert (list(reply.tokens), reply.finish) == ([hello, hello], "stop")


@pytest.mark.parametrize("stop", ["<|im_start|>", "語", "🙂 b"])
def test_stop_strings_match_special_tokens_and_split_characters(tokenizer, stop):
    tokens = tokenizer.encode(f"日本🙂日本 a {stop}").ids
    ending = Ending(ask([0], stop=(stop,)), tokenizer, frozenset())
    assert [ending.reached(token) for token in tokens] == [False] * (len(tokens) - 1) + [True]


def test_a_stop_string_is_found_in_a_run_of_fallback_bytes():
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    ending = Ending(ask([0], stop=("語",)), tokenizer, frozenset())
    assert [ending.reached(byte) for byte in "日本語".encode()] == [False] * 8 + [True]


async def test_penalties_count_the_reply_and_not_the_prompt(engine):
    bias = {50: 200, 60: 130}
    reply = await answer(engine, ask([50], max_new_tokens=3, temperature=0, logit_bias=bias, presence_penalty=1000))
    assert list(reply.tokens[:2]) == [50, 60]
    assert reply.tokens[2] not in bias


async def test_a_reply_is_cut_at_the_context(start, checkpoint):
    engine = start(checkpoint(max_position_embeddings=100))
    limits = await engine.check()
    assert (limits.context_length, limits.prompt_length) == (100, 99)
    reply = await answer(engine, ask(prompt(90), max_new_tokens=50))
    assert (len(reply.tokens), reply.finish) == (10, "length")


async def test_a_reply_under_a_grammar_satisfies_it_and_replays(engine, checkpoint, tokenizer):
    content = {"type": "json_schema", "json_schema": {"enum": ["Oslo", "Lima"]}}
    grammar = tag({"type": "tag", "begin": "<call>", "content": content, "end": "</call>"})
    request = ask(prompt(6), grammar=grammar, top_k=2048, masks=True, max_new_tokens=30, logit_bias=None)
    reply = await answer(engine, request)
    text = tokenizer.decode(list(reply.tokens[:-1]))
    assert json.loads(text.removeprefix("<call>").removesuffix("</call>")) in ("Oslo", "Lima")
    assert (reply.tokens[-1], reply.mask_sizes[-1], reply.finish) == (EOS, 1, "stop")
    assert all("<call>".startswith(tokenizer.decode([token])) for token in reply.mask_ids[: reply.mask_sizes[0]])
    assert_replays(checkpoint(), request, reply)


async def test_a_bad_request_is_rejected_with_its_cause_and_the_engine_goes_on(engine):
    cases = [
        (ask([]), "a prompt must have"),
        (ask(prompt(8192)), "a prompt must have"),
        (ask([49152]), "outside the vocabulary"),
        (ask([-1]), "outside the vocabulary"),
        (ask([5], logit_bias={49152: 1}), "outside the vocabulary"),
        (ask([5], logit_bias={1: float("nan")}), "finite"),
        (ask([5], max_new_tokens=0), "max_new_tokens"),
        (ask([5], temperature=float("nan")), "temperature"),
        (ask([5], top_p=0), "top_p"),
        (ask([5], top_k=0), "top_k"),
        (ask([5], min_p=2), "min_p"),
        (ask([5], repetition_penalty=0), "repetition_penalty"),
        (ask([5], masks=True), "masks need a top_k"),
        (ask([5], masks=True, top_k=4097), "masks need a top_k"),
        (ask([5], adapter="absent"), "no adapter 'absent'"),
        (ask([5], experts_from=0), "no routed experts"),
        (ask([5], indexer_from=0), "indexer"),
        (ask([5], grammar="{"), "compile: Invalid JSON"),
        (ask([5], grammar=tag({"type": "regex", "pattern": "("})), "compile: Regex"),
        (ask([5], grammar=tag({"type": "json_schema", "json_schema": {"type": "colour"}})), "grammar"),
    ]
    for request, cause in cases:
        with pytest.raises(Rejected, match=cause):
            await answer(engine, request)
    assert (await answer(engine, ask([5]))).finish == "length"


async def test_closing_the_engine_fails_open_and_later_requests(engine):
    stream = engine.generate(ask([5], max_new_tokens=8000, stream=True))
    await anext(stream)
    await engine.close()
    with pytest.raises(Unreachable):
        _ = [piece async for piece in stream]
    for call in (engine.status, engine.check, engine.pause, lambda: answer(engine, ask([5]))):
        with pytest.raises(Unreachable):
            await call()
