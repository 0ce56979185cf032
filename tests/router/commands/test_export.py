import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sessions import export as streams
from sessions.errors import Conflict
from tests.fake_sglang import FakeSGLang
from tests.harness import user
from tests.tiny_models import save_tiny_model
from tests.trainer import cut, delete, played, samples

either_format = pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "exports").mkdir()
    return tmp_path / "exports"


def read(file):
    if file.suffix == ".parquet":
        return pq.read_table(file).to_pylist()
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def comparable(sample):
    floats = {name: np.float32(sample[name]).tolist() for name in ("logprobs", "temperatures")}
    return {"routed_experts": None, "indexer_topk": None} | sample | floats


def assert_holds(file, expected):
    rows = [row | {"metadata": json.loads(row["metadata"])} for row in read(file)]
    assert list(map(comparable, rows)) == list(map(comparable, expected))


@either_format
async def test_a_batch_comes_whole_also_by_way_of_the_disk(router, command, folder, name, monkeypatch):
    monkeypatch.setattr("router.commands.remote._IN_MEMORY_BYTES", 100)
    monkeypatch.setattr("router.commands.parquet._GROUP_BYTES", 10_000)
    await played(router, [0, 1], top_k=5, temperature=0.7, prompt_id="p", metadata={"big": 2**60, "list": [1, "a"]})
    await played(router, [1, 0, 1])
    await cut(router, "run/..1", 2)
    assert "Wrote 5 samples" in (await command(router, "export", folder / name, "--batch", "run/..1")).text
    assert_holds(folder / name, await samples(router, "run/..1"))
    assert [file.name for file in folder.iterdir()] == [name]


@either_format
async def test_all_sessions_come_with_whatever_captures_each_has(
    start_router, command, folder, name, tmp_path, model_dir
):
    model = save_tiny_model(tmp_path / "moe", model_dir, kind="moe")
    async with FakeSGLang(model, experts=(3, 2)) as fake:
        router = await start_router(model=model, engine=[fake.url], routed_experts=True)
        sessions = [await router.session(evaluation=n % 3 == 0, metadata={"n": [n, "x"][n % 2]}) for n in range(11)]
        for session in sessions[:10]:
            await session.chat([user("Go")], n=2)
        await sessions[4].finish(error="crashed")
        assert "Wrote 20 samples" in (await command(router, "export", folder / name)).text
        expected = [sample for session in sessions for sample in await session.samples()]
        assert {"routed_experts" in sample for sample in expected} == {True, False}
        assert_holds(folder / name, expected)
        assert "Wrote 2 samples" in (await command(router, "export", folder / name, "--in-state", "failed")).text
        assert_holds(folder / name, await sessions[4].samples())


async def test_a_session_has_its_text_on_request_and_types_even_for_nulls(router, fake, session, command, folder):
    fake.replies.append("Héllo")
    await session.chat([user("Go")])
    arguments = "export", folder / "out.parquet", "--session", session.id[:12], "--text"
    assert "Wrote 1 sample " in (await command(router, *arguments)).text
    [row], schema = read(folder / "out.parquet"), pq.read_schema(folder / "out.parquet")
    assert row["prompt"].endswith("Go<|im_end|>\n<|im_start|>assistant\n")
    assert (row["response"], row["reward"]) == ("Héllo<|im_end|>", None)
    types = [schema.field(name).type for name in ("reward", "group_id", "truncated", "mask_ids", "logprobs")]
    assert types == [pa.float64(), pa.string(), pa.bool_(), pa.list_(pa.int32()), pa.list_(pa.float32())]
    assert "Cannot read the tokenizer" in (await command(router, *arguments, "--tokenizer", folder)).refusal


@either_format
async def test_a_read_that_breaks_off_leaves_the_old_file(router, command, folder, name, monkeypatch):
    await played(router, [0] * 10)
    (folder / name).write_text("old")
    last, read_array = 10, streams.read_array

    def failing(db, array, run):
        if last in run.shapes["session"]:
            raise Conflict("Lost.")
        return read_array(db, array, run)

    monkeypatch.setattr(streams, "read_array", failing)
    assert "did not finish its answer" in (await command(router, "export", folder / name)).refusal
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [(name, "old")]


async def test_a_session_that_is_freed_meanwhile_is_left_out_and_counted(router, command, folder, monkeypatch):
    sessions = [await router.session() for _ in range(2)]
    for session in sessions:
        await session.chat([user("Go")])
    read_store = router.service.database.read

    async def delete_before_reading(query, *arguments):
        if query.__name__ == "of_session" and arguments == (sessions[0].id,):
            await delete(router, sessions[0].path)
        return await read_store(query, *arguments)

    monkeypatch.setattr(router.service.database, "read", delete_before_reading)
    assert "Left out: 1 session" in (await command(router, "export", folder / "out.jsonl")).text
    assert_holds(folder / "out.jsonl", await sessions[1].samples())


async def test_progress_is_shown_on_a_terminal(router, command, folder, monkeypatch):
    await played(router, [0, 1])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "0/2" in (await command(router, "export", folder / "out.jsonl")).err


async def test_what_cannot_be_exported_is_one_line_and_no_file(router, command, folder, monkeypatch):
    await played(router, [0, 1])
    await cut(router, "done", 1)
    await delete(router, "/batches/done")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for arguments, cause in (
        (["out.csv"], ".parquet or .jsonl"),
        (["out.parquet"], "extra `parquet`"),
        (["absent/out.jsonl"], "Cannot write"),
        (["out.jsonl", "--batch", ".."], "No batch is named '..'"),
        (["out.jsonl", "--batch", "done"], "was acknowledged"),
        (["out.jsonl", "--in-state", "open"], "no such samples"),
        (["out.jsonl", "--batch", "b", "--in-state", "open"], "--in-state"),
        (["out.jsonl", "--batch", "b", "--session", "rrs_0"], "not both"),
    ):
        assert cause in (await command(router, "export", folder / arguments[0], *arguments[1:])).refusal
    assert not list(folder.iterdir())
