import asyncio
import base64
import math
from contextlib import suppress

import pytest
from tokenizers import Tokenizer

from engines.errors import Faulty, Misfit, NotReady, Rejected, Spoiled, Unreachable
from engines.pieces import join
from engines.protocol import Limits
from engines.sglang.transport import cancellable
from tests.engines.rig import EOS, PROMPT, as_sample, ask, collect, until
from tests.fake_sglang import Reply, assert_exact, expected_rows


def setting(**fields):
    """An edit of a reply's last event."""
    return lambda event: event["meta_info"]["finish_reason"] and event["meta_info"].update(fields)


async def checked(rig, **options):
    fake = await rig.fake(**options)
    engine = rig.engine(fake)
    await engine.check()
    return fake, engine


@pytest.mark.parametrize("masks", [False, True])
async def test_a_reply_is_the_same_however_it_travels(rig, mode, masks):
    fake, engine = await checked(rig, experts=(3, 2), indexer=(2, 4), key="secret", launch_label="4", **mode[0])
    fake.replies.append([11, 110, 1100, EOS])
    request = ask(masks=masks, top_logprobs=3, experts_from=2, indexer_from=3, **mode[1])
    pieces = await collect(engine.generate(request))
    reply, whole = join(pieces), [*PROMPT, 11, 110, 1100, EOS]
    assert len(pieces) == (4 if request.stream else 1)
    assert (reply.tokens.tolist(), reply.versions.tolist(), reply.finish) == (whole[5:], [4] * 4, "stop")
    assert [[token for token, _ in row] for row in reply.top_logprobs] == [[t, t + 1, t + 2] for t in whole[5:]]
    assert reply.experts.tolist() == expected_rows(whole, (3, 2), 2).tolist()
    assert reply.indexer.tolist() == expected_rows(whole, (2, 4), 3).tolist()
    assert_exact(as_sample(request, reply))
    assert fake.requests[0].get("stream", False) == request.stream
    await engine.close()
    assert not fake.aborted


async def test_every_setting_reaches_the_server_explicitly(rig):
    fake, engine = await checked(rig)
    request = ask(top_k=-1, stop=("x",), logit_bias={5: -1.5}, grammar="{}", adapter="lora", cache_salt="3", min_p=0.1)
    await collect(engine.generate(request))
    (body,) = fake.requests
    assert (body["input_ids"], body["lora_path"], body["cache_salt"]) == (PROMPT, "lora", "3")
    assert body["sampling_params"] == {
        "max_new_tokens": 50,
        "temperature": 0.7,
        "top_p": 1,
        "top_k": -1,
        "min_p": 0.1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "repetition_penalty": 1,
        "stop": ["x"],
        "stop_token_ids": [EOS],
        "logit_bias": {"5": -1.5},
        "structural_tag": "{}",
    }


async def test_a_stop_string_that_is_not_unicode_is_the_requests_fault(rig):
    _, engine = await checked(rig)
    with pytest.raises(Rejected):
        await collect(engine.generate(ask(stop=("\ud800",))))


@pytest.mark.parametrize("mask", [[7, 8], [9, 8, 7]], ids=["as top_k", "wider after a tie"])
async def test_a_mask_is_kept_whole_with_the_logprob_over_it(rig, mask):
    fake, engine = await checked(rig)
    edit = setting(
        output_token_logprobs=[[math.log(0.6), 7, None]],
        output_token_sampling_mask=[mask],
        output_token_sampling_logprobs=[math.log(2 / 3)],
    )
    fake.replies.append(Reply([7], edit=edit))
    (reply,) = await collect(engine.generate(ask(masks=True, top_k=2)))
    assert (reply.mask_ids.tolist(), reply.logprobs[0]) == (mask, pytest.approx(math.log(2 / 3)))


def spans(*triples):
    return [{"version": version, "start": start, "end": end} for version, start, end in triples]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"output_token_logprobs": [[-0.5, 7, None], [None, 8, None]]}, "logprob is null"),
        ({"output_token_logprobs": [[-0.5, 7, None], [0.5, 8, None]]}, "positive"),
        ({"output_token_logprobs": [[-0.5, 7, None], [-1e300, 8, None]]}, "not finite"),
        ({"output_token_logprobs": [[-0.5, 7, None], ["-1", 8, None]]}, "not a number"),
        ({"output_token_logprobs": [[-0.5, 7, None]]}, "1 logprobs are not those of its 2"),
        ({"output_token_logprobs": [[-0.5, 8, None], [-0.5, 7, None]]}, "are not those"),
        ({"output_token_logprobs": None}, "list is missing"),
        ({"output_token_sampling_logprobs": [-0.5, None]}, "logprob is null"),
        ({"output_token_sampling_logprobs": [-0.5]}, "1 logprobs over their masks"),
        ({"output_token_sampling_mask": []}, "0 sampling masks"),
        ({"output_token_sampling_mask": [[7], None]}, "null"),
        ({"output_token_sampling_mask": [7, 8]}, "sampling masks"),
        ({"output_token_sampling_mask": [[7, 8], []]}, "outside its sampling mask"),
        ({"output_token_sampling_mask": [[7, 7], [9]]}, "outside its sampling mask"),
        ({"output_token_sampling_mask": [[7], [8, 49152]]}, "outside the vocabulary"),
        ({"output_token_sampling_mask": [[7], [8, 2**32 + 1]]}, "outside the vocabulary"),
        ({"output_token_sampling_mask": [[7], [8, -1]]}, "a token is"),
        ({"output_token_sampling_mask": [[7], [8, 1.5]]}, "a token is"),
        ({"output_top_logprobs": [[]]}, "1 lists of top logprobs"),
        ({"finish_reason": {"type": "stop", "matched": "NaN happened"}}, "NaN"),
        ({"finish_reason": {"type": "bored"}}, "bored"),
        ({"finish_reason": None}, "no finish reason"),
        ({"prompt_tokens": 4}, "4 prompt tokens of the 5"),
        ({"completion_tokens": 3}, "counted 3"),
        ({"routed_experts": None}, "experts are missing"),
        ({"routed_experts": base64.b64encode(bytes(20)).decode()}, r"shape \(6, 3, 2\)"),
        ({"weight_versions": spans(("step-5", 0, 2))}, "not a whole number"),
        ({"weight_versions": spans(("9999999999", 0, 2))}, "not a whole number"),
        ({"weight_versions": spans(("1", 0, 1))}, "do not cover"),
        ({"weight_versions": spans(("1", 0, 0), ("2", 1, 2))}, "do not cover"),
        ({"weight_versions": spans(("2", 0, 1), ("1", 1, 2))}, "went down"),
    ],
)
async def test_wrong_data_is_a_fault_that_names_the_engine(rig, fields, words):
    fake = await rig.fake(experts=(3, 2))
    fake.replies.append(Reply([7, 8], edit=setting(**fields)))
    with pytest.raises(Faulty, match=words) as caught:
        await collect(rig.engine(fake).generate(ask(masks=True, top_logprobs=1, experts_from=0)))
    assert fake.url in str(caught.value)


async def test_a_sampled_token_outside_the_vocabulary_is_a_fault(rig, mode):
    fake, engine = await checked(rig, **mode[0])
    fake.replies.append([7, 49152, 8])
    with pytest.raises(Faulty, match="outside the vocabulary"):
        await collect(engine.generate(ask(**mode[1])))


@pytest.mark.parametrize("ids", [[9, 8], [78, 8]])
async def test_a_cumulative_stream_may_not_change_its_past(rig, ids):
    fake, engine = await checked(rig)
    fake.replies.append(
        Reply([7, 8], edit=lambda event: len(event["output_ids"]) == 2 and event.update(output_ids=ids))
    )
    with pytest.raises(Faulty, match="does not repeat"):
        await collect(engine.generate(ask(stream=True)))


async def test_a_stream_whose_versions_prove_wrong_is_spoiled(rig):
    fake, engine = await checked(rig, launch_label="5")
    fake.replies.append(Reply([7, 8, 9], edit=setting(weight_versions=spans(("4", 0, 1), ("5", 1, 3)))))
    with pytest.raises(Spoiled):
        await collect(engine.generate(ask(stream=True)))


async def test_an_event_larger_than_a_read_is_put_together(rig):
    _, engine = await checked(rig, mask_width=4096, reply_length=30)
    request = ask(stream=True, masks=True, top_k=4096)
    reply = join(await collect(engine.generate(request)))
    assert reply.mask_sizes.tolist() == [4096] * 30
    assert_exact(as_sample(request, reply))


async def test_a_reply_that_is_given_up_is_aborted_by_a_fresh_id_of_fixed_length(rig, mode):
    fake, engine = await checked(rig, **mode[0])
    fake.replies += [Reply(gate=asyncio.Event(), gate_after=2) for _ in range(12)]
    tasks = [asyncio.create_task(collect(engine.generate(ask(**mode[1])))) for _ in range(12)]
    await fake.wait_for(12)
    for task in tasks:
        task.cancel()
    await until(lambda: len(fake.aborted) == 12 and not fake.jobs)
    assert set(fake.aborted) == {body["rid"] for body in fake.requests}
    assert {len(rid) for rid in fake.aborted} == {32}


async def test_closing_a_stream_aborts_it(rig):
    fake, engine = await checked(rig)
    fake.replies.append(Reply(gate=asyncio.Event(), gate_after=1))
    pieces = engine.generate(ask(stream=True))
    await anext(pieces)
    await pieces.aclose()
    await until(lambda: fake.aborted == [fake.requests[0]["rid"]])


async def test_a_server_that_dies_is_unreachable(rig, mode):
    fake, engine = await checked(rig, **mode[0])
    fake.replies.append(Reply(die_after=2))
    for call in (collect(engine.generate(ask(**mode[1]))), engine.status(), engine.check()):
        with pytest.raises(Unreachable, match=fake.url):
            await call


async def test_a_cancellation_that_comes_together_with_a_result_is_not_lost():
    async def swallowing():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    task = asyncio.create_task(cancellable(swallowing()))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_proxy_variables_are_ignored(rig, monkeypatch):
    proxy = await rig.fake()
    await proxy.stop()
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    _, engine = await checked(rig)
    assert await collect(engine.generate(ask()))


async def test_the_check_gives_the_servers_limits(rig):
    engine = rig.engine(await rig.fake(context_length=100, mask_limit=8))
    assert await engine.check() == Limits(context_length=98, prompt_length=93, mask_size=8)


@pytest.mark.parametrize(
    ("server", "router", "words"),
    [
        ({"original_logprobs": True}, {}, "leave out the temperature"),
        ({"mask_limit": 0}, {}, "refused a draw with a sampling mask"),
        ({"launch_label": "step-5"}, {}, "--weight-version"),
        ({"key": "secret"}, {"key": None}, "key is missing or wrong"),
        ({"key": "secret", "settings": {"max_req_input_len": None}}, {}, "as SGLang does"),
        ({}, {"vocab_size": 50_000}, "logit_bias"),
        ({}, {"experts": (3, 2)}, "--enable-return-routed-experts"),
        ({}, {"indexer": (3, 2)}, "--enable-return-indexer-topk"),
        ({"experts": (4, 2)}, {"experts": (3, 2)}, "shape"),
        ({"settings": {"allow_auto_truncate": True}}, {}, "--allow-auto-truncate"),
        ({"settings": {"enable_deterministic_inference": True}}, {}, "one seed"),
        ({"settings": {"speculative_accept_threshold_acc": 0.9}}, {}, "--speculative-accept-threshold"),
        ({"settings": {"preferred_sampling_params": {"top_k": 5, "ignore_eos": True}}}, {}, "imposes ignore_eos on"),
    ],
)
async def test_a_misfit_is_refused_with_the_reason(rig, server, router, words):
    with pytest.raises(Misfit, match=words) as caught:
        await rig.engine(await rig.fake(**server), **router).check()
    assert "secret" not in str(caught.value)


async def test_two_swapped_ids_make_another_vocabulary(rig):
    fake = await rig.fake()
    first, second = (f'"{fake.tokenizer.id_to_token(id)}":' for id in (30_001, 30_002))
    text = fake.tokenizer.to_str().replace(first + "30001", first + "30002").replace(second + "30002", second + "30001")
    with pytest.raises(Misfit, match=r"another tokenizer.*29952 to 30207"):
        await rig.engine(fake, tokenizer=Tokenizer.from_str(text)).check()


async def test_a_server_that_only_splits_text_differently_fits(rig):
    fake = await rig.fake()
    tokenizer = Tokenizer.from_str(fake.tokenizer.to_str())
    tokenizer.pre_tokenizer = None
    assert await rig.engine(fake, tokenizer=tokenizer).check()


async def test_the_check_of_a_paused_server_ends_at_once_with_its_limits(rig):
    engine = rig.engine(await rig.fake())
    await engine.pause()
    with pytest.raises(NotReady) as caught:
        await engine.check()
    assert caught.value.limits.context_length == 4094
    assert (await engine.status()).paused
