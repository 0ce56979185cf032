"""A store that cannot grow: on a small filesystem that only the router sees, or under a limit on its files' size."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sessions.store.backend import RESERVE
from tests.fake_sglang import assert_exact
from tests.harness import RouterProcess, ok, refused, user

ROOM = 2**20
UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


@pytest.fixture
def database_url():
    return None


@pytest.fixture
def on_a_small_disk(tmp_path):
    """The command of a router whose data folder is a little larger than the reserve."""
    (tmp_path / "data").mkdir()
    mount = f'mount -t tmpfs -o size={RESERVE + 16 * ROOM} tmpfs "$0" && exec "$@"'
    command = [*UNSHARE, "sh", "-c", mount, tmp_path / "data"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("This user may not mount a filesystem")
    return [*command, sys.executable, "-m", "router"]


async def talk_until_refused(session, fake):
    fake.mask_width, history = 2000, []
    for _ in range(100):
        answer = await session.post([*history, user("On")], top_k=2000)
        if not answer.is_success:
            refused(answer, 503, "store_unavailable")
            return history
        history += [user("On"), ok(answer)["choices"][0]["message"]]
    raise AssertionError("The store never filled up")


async def assert_goes_on(session, history):
    assert history
    await session.chat([*history, user("Last")])
    assert [turn["reply"] for turn in (await session.inspect())["turns"][:-1]] == history[1::2]
    [sample] = await session.samples()
    assert_exact(sample)
    assert (await session.finish(reward=1))["state"] == "finished"
    await session.router.session()


async def test_a_full_disk_loses_nothing_and_the_router_recovers(serve_flags, on_a_small_disk, fake, tmp_path):
    async with RouterProcess(*serve_flags, command=on_a_small_disk) as router:
        session, folder = await router.session(), Path(f"/proc/{router.process.pid}/root{tmp_path}/data")
        free = shutil.disk_usage(folder).free
        assert free < RESERVE + 16 * ROOM
        with (folder / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, free - ROOM)
        refused(await router.http.post("/sessions"), 503, "disk_full")
        history = await talk_until_refused(session, fake)
        assert (await session.inspect())["turn_count"] == len(history) // 2
        (folder / "ballast").unlink()
        await assert_goes_on(session, history)
    assert "Traceback" not in router.log


@pytest.mark.parametrize("killed", [False, True])
async def test_files_that_cannot_grow_lose_nothing_even_to_a_kill(serve_flags, fake, killed):
    async with RouterProcess(*serve_flags) as router:
        session = await router.session()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(router.process.pid, resource.RLIMIT_FSIZE, (ROOM, limits[1]))
        history = await talk_until_refused(session, fake)
        if killed:
            await router.restart()
        else:
            resource.prlimit(router.process.pid, resource.RLIMIT_FSIZE, limits)
        await assert_goes_on(session, history)
