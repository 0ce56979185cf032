import json

import httpx
import numpy as np
import pytest

from sessions import export
from sessions.store import freeing, queues
from tests.fake_sglang import FakeSGLang, Reply, assert_exact, expected_rows
from tests.harness import user
from tests.trainer import cut, new_group, played, samples, tensors


async def branching_batch(router, fake):
    """Rollouts of several turns that share a first reply, with masks on some turns and a change of version in one."""
    for size in (2, 3):
        group = await new_group(router, size)
        for reward, session in enumerate(group.sessions):
            fake.replies.append(Reply("one two three", abort_after=2, next_version=fake.version + 1))
            start = [user("Go " * (1 + 20 * reward))]
            start.append(await session.chat(start))
            more = await session.chat([*start, user("Left")], top_k=3)
            await session.chat([*start, user("Right")])
            await session.chat([*start, user("Left"), more, user("On")], top_p=0.5)
            await session.finish(reward=reward)
    await cut(router, "b", 2)


@pytest.mark.parametrize("part_bytes", [1, 700, 2**20])
async def test_both_formats_hold_the_same_exact_samples_however_they_are_parted(router, fake, monkeypatch, part_bytes):
    await branching_batch(router, fake)
    monkeypatch.setattr(export, "_PART_BYTES", part_bytes)
    found, arrays = await samples(router, "b"), await tensors(router, "b")
    assert arrays.pop("offsets").tolist() == [0, *np.cumsum([len(sample["tokens"]) for sample in found])]
    info = json.loads(arrays.pop("info").tobytes())
    assert info == [{key: value for key, value in sample.items() if key not in arrays} for sample in found]
    for name, array in arrays.items():
        assert np.array_equal(array, np.concatenate([sample[name] for sample in found]).astype(array.dtype)), name
    assert arrays["loss_mask"].sum() == 5 * (4 + 3 * 12)
    assert arrays["mask_sizes"].sum() == len(arrays["mask_ids"]) > 0
    for sample in found:
        assert_exact(sample)


@pytest.mark.parametrize("world_size", [1, 3, 12])
async def test_ranks_share_the_batch_and_are_padded_to_equal_counts(router, fake, world_size):
    await branching_batch(router, fake)
    whole = await samples(router, "b")
    shares = [await samples(router, "b", rank=rank, world_size=world_size) for rank in range(world_size)]
    assert {len(share) for share in shares} == {-(-len(whole) // world_size)}
    real = [sample for share in shares for sample in share if not sample["padding"]]
    assert sorted(real, key=whole.index) == whole
    for sample in (sample for share in shares for sample in share if sample["padding"]):
        assert (sample["advantage"], set(sample["loss_mask"]), sample["mask_ids"]) == (0, {0}, [])
        assert any(other["tokens"][: len(sample["tokens"])] == sample["tokens"] for other in whole)
        assert len(sample["tokens"]) == len(sample["logprobs"]) > 1
    assert await samples(router, "b", rank=0, world_size=world_size) == shares[0]


async def test_a_share_needs_both_numbers(router):
    await played(router, [1, 0])
    await cut(router, "b", 1)
    for query in ("rank=0", "world_size=2", "rank=2&world_size=2", "rank=-1&world_size=2", "format=csv"):
        assert (await router.http.get(f"/batches/b/samples?{query}")).status_code == 400


async def test_routed_experts_line_up_in_samples_and_in_padding(model_dir, start_router, tmp_path, monkeypatch):
    model = tmp_path / "moe"
    model.mkdir()
    for file in model_dir.glob("*.json"):
        (model / file.name).write_bytes(file.read_bytes())
    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": 3, "num_experts_per_tok": 2}
    (model / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(export, "_PART_BYTES", 100)
    async with FakeSGLang(model, experts=(3, 2)) as fake:
        router = await start_router(model=model, engine=[fake.url], routed_experts=True)
        await branching_batch(router, fake)
        for rank in range(3):
            arrays = await tensors(router, "b", rank=rank, world_size=3)
            for start, end in zip(arrays["offsets"], arrays["offsets"][1:], strict=False):
                rows = expected_rows(arrays["tokens"][start:end], (3, 2))
                assert np.array_equal(arrays["routed_experts"][start : end - 1], rows)


@pytest.mark.parametrize("format", ["json", "safetensors"])
async def test_a_read_that_is_overtaken_by_a_reset_fails(router, monkeypatch, caplog, format):
    await played(router, [1, 0])
    await cut(router, "b", 1)
    monkeypatch.setattr(export, "_PART_BYTES", 1)
    database, parts = router.service.database, []
    read = database.read

    def reset(db):
        queues.reset(db, "default")
        while freeing.free_groups(db) is not None or freeing.free_turns(db):
            pass

    async def overtaken(query, *arguments):
        if query in (export._json_part, export._raw_part):
            parts.append(query)
            if len(parts) == 2:
                await database.write(reset)
        return await read(query, *arguments)

    monkeypatch.setattr(database, "read", overtaken)
    with pytest.raises(httpx.RemoteProtocolError):
        await router.http.get(f"/batches/b/samples?format={format}")
    assert "deleted while they were being read" in caplog.text
    assert "Traceback" not in caplog.text
