import asyncio

import numpy as np
import pytest
from msgspec import structs

from router.client import Batch, Conflict, Invalid, Shortfall, asynchronous
from tests.fake_sglang import assert_exact
from tests.harness import ok, until, user
from tests.router.client.rollouts import fill


def plain(sample):
    return structs.asdict(sample.info) | {name: array.tolist() for name, array in sample.arrays().items()}


@pytest.fixture
async def batch(client):
    await fill(client, [1, 0, 0], [1, 1], [0, 0.5])
    return await client.batch("step 1", 2)


async def test_a_batch_is_what_the_router_holds(batch, router):
    expected = ok(await router.http.get("/batches/step 1/samples?format=json"))["samples"]
    for sample, other in zip(batch, expected, strict=True):
        assert plain(sample) == other | {"logprobs": np.float32(other["logprobs"]).tolist()}
        assert_exact(sample.arrays())
    assert batch.rewards.tolist() == [1, 0, 0, 0, 0.5]
    assert batch.advantages[3:] == pytest.approx([-1, 1], abs=1e-4)
    assert batch.metrics["groups/dropped/all_solved"] == 1
    assert [(group.prompt_id, group.cause) for group in batch.report.dropped_groups] == [("p1", "all_solved")]


async def test_decoding_and_slicing_neighbours_copy_nothing(batch, router):
    data = bytearray((await router.http.get("/batches/step 1/samples")).content)
    decoded = Batch.decode(data)
    for part in (decoded, decoded[1:3], decoded[1]):
        assert all(np.shares_memory(array, np.frombuffer(data, np.uint8)) for array in part.arrays().values())
    assert all(array.flags.aligned and array.flags.writeable for array in batch.arrays().values())


async def test_every_field_is_sliced_alike(batch):
    samples = [plain(sample) for sample in batch]
    assert len(batch.mask_ids)
    for index in (slice(1, 4), slice(None, None, -2), slice(3, 1), [4, 1, 1, -2], [], batch.rewards > 0, range(2)):
        places = np.arange(5)[index].tolist()
        part = batch[index]
        assert [plain(sample) for sample in part] == [samples[place] for place in places]
        assert part.finish_reasons == [batch.finish_reasons[place] for place in places]
        assert part.metrics == batch.metrics
    assert plain(batch[-1]) == plain(batch[np.int64(4)]) == plain(batch[[4, 1]][:1][0]) == samples[4]
    with pytest.raises(IndexError):
        batch[5]


async def test_text_and_finish_reasons_come_on_request(client, fake):
    fake.replies += ["Four.", "one two three"]
    async with client.session() as session:
        await session.chat([user("2+2?")])
        await session.chat([user("Count")], max_tokens=2)
        await session.finish(1)
    samples = await session.samples()
    assert samples.texts(fake.tokenizer) == ["Four.", "one two"]
    assert samples.finish_reasons == ["stop", "length"]
    whole = samples[0].text(fake.tokenizer, prompt=True, special_tokens=True)
    assert whole.endswith("2+2?<|im_end|>\n<|im_start|>assistant\nFour.<|im_end|>")


async def test_a_session_with_no_turn_has_an_empty_batch(client):
    samples = await (await client.create_session()).samples()
    assert (len(samples), list(samples), len(samples[:])) == (0, [], 0)


async def test_waiting_goes_on_through_202s(client, monkeypatch, caplog):
    monkeypatch.setattr(asynchronous, "_POLL_SECONDS", 0.01)
    waiting = asyncio.create_task(client.batch("b", 1))
    await until(lambda: caplog.text.count("0 of 1 groups") >= 2)
    await fill(client, [1, 0])
    assert len(await waiting) == 2


async def test_a_timeout_says_why_and_consumes_nothing(client):
    await fill(client, [0, 0], [1, 0])
    with pytest.raises(Shortfall, match="1 of 2 groups are usable, 0 open; dropped: 1 all_zero"):
        await client.batch("b", 2, timeout=0.01)
    assert len(await client.batch("b", 2, timeout=0, drop_zero_variance=False)) == 4


async def test_ranks_share_a_batch_until_it_is_acknowledged(client, batch):
    shares = [await client.batch("step 1", 2, rank=rank, world_size=2) for rank in range(2)]
    assert [len(share) for share in shares] == [3, 3]
    real = [info.session_id for share in shares for info in share.infos if not info.padding]
    assert sorted(real) == sorted(info.session_id for info in batch.infos)
    await client.acknowledge("step 1")
    with pytest.raises(Conflict) as caught:
        await client.batch("step 1", 2)
    assert caught.value.code == "batch_acknowledged"


async def test_a_wrong_rank_or_rule_is_refused_before_a_batch_is_cut(client):
    await fill(client, [1, 0])
    with pytest.raises(Invalid, match="rank"):
        await client.batch("b", 1, rank=2, world_size=2)
    with pytest.raises(Invalid, match="max_stalenes: Extra"):
        await client.batch("b", 1, max_stalenes=1)
    assert (await client.queue()).usable == 1


@pytest.mark.parametrize("name", ["run/1?x=#", "..", "50%2F", "schritt ü"])
async def test_names_are_any_text(client, name):
    await fill(client, [1, 0], queue=name)
    assert (await client.batch(name, 1, queue=name)).report.name == name
    assert [each.name for each in await client.latest_batches(name)] == [name]
    assert (await client.queue(name)).trained == 1
    await client.reset_queue(name)
    assert (await client.queue(name)).trained == 0


async def test_an_eval_reports_what_has_arrived(client):
    await client.open_eval("e", step=7, groups=2)
    await fill(client, [1, 0], eval="e")
    report = await client.eval("e", timeout=0.01)
    assert (report.complete, report.finished, report.metrics["pass@2"]) == (False, 1, 1)
    waiting = asyncio.create_task(client.eval("e", timeout=None))
    assert (await client.close_eval("e")).complete
    assert (await waiting).step == 7
    await client.delete_eval("e")
    assert (await client.open_eval("e", step=8, groups=1)).finished == 0
