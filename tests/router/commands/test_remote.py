"""What the commands that talk to a router share."""

import subprocess
import sys

import pytest

from tests.harness import ok, refused


@pytest.fixture
def every(tmp_path):
    return ["status"], ["show", "rrs_0"], ["export", tmp_path / "out.jsonl"], ["verify", tmp_path, "--batch", "b"]


async def test_a_router_that_is_away_is_one_line(router, command, every):
    await router.stop()
    for arguments in every:
        assert f"No router answers at {router.url}" in (await command(router, *arguments)).refusal


async def test_a_missing_or_wrong_key_is_one_line(start_router, command, every):
    router = await start_router(admin_key="right")
    for arguments in every:
        for key in ([], ["--admin-key", "wrong"]):
            assert "--admin-key" in (await command(router, *arguments, *key)).refusal
    assert "is healthy" in (await command(router, "status", "--admin-key", "right")).text


async def test_a_server_that_is_no_router_is_one_line(fake, command, every):
    for arguments in every:
        assert "not a rollout router's" in (await command(fake, *arguments)).refusal


async def test_a_prefix_must_name_one_session(router, command, monkeypatch):
    ids = [f"rrs_{digits:0<32}" for digits in ("abcd1234ff", "abcd12340", "abcd1235")]
    monkeypatch.setattr("sessions.store.sessions.new_session_id", iter(ids).__next__)
    sessions = [await router.session() for _ in ids]
    await sessions[0].finish(error="first")
    assert "Several" in (await command(router, "show", "rrs_abcd1234")).refusal
    assert "first" in (await command(router, "show", "rrs_abcd1234f")).text
    assert "rrs_abcd1235: open" in (await command(router, "show", ids[2])).text
    assert "No session" in (await command(router, "show", "rrs_abcd1236")).refusal
    assert "such as rrs_" in (await command(router, "show", "step-1")).refusal

    listed = ok(await router.http.get("/sessions?id_prefix=rrs_abcd1234&state=open"))["sessions"]
    assert [each["session_id"] for each in listed] == [ids[1]]
    assert refused(await router.http.get("/sessions?id_prefix=abcd"), 400)["param"] == "id_prefix"


def test_help_loads_nothing_slow():
    arguments = [sys.executable, "-X", "importtime", "-m", "router", "verify", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--tolerance" in done.stdout
    assert "router.commands.export" in imported
    assert not imported & {"torch", "transformers", "pyarrow", "fastapi"}
