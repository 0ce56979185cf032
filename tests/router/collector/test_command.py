import asyncio
import json
import signal
import sys

import pytest

from tests.harness import ok
from tests.router.collector.processes import running

AGENT = """
import asyncio, itertools, os

rewards = {}

async def solve(prompt, session):
    await session.chat([{"role": "user", "content": prompt["text"]}])
    if str(prompt["id"]) in os.environ.get("HANG", ""):
        await asyncio.Event().wait()
    return next(rewards.setdefault(prompt["id"], itertools.cycle([0, 1])))
"""


@pytest.fixture
def collect(router, tmp_path):
    (tmp_path / "my_agent.py").write_text(AGENT)
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"id": n, "text": "Hi"}) + "\n" for n in range(6)))
    # As the installed command does, it starts without the working folder on its path.
    command = sys.executable, "-P", "-m", "router", "collect", "prompts.jsonl", "my_agent:solve", "--url", router.url
    return lambda *flags: running(*command, "--group-size", 2, *flags, log=tmp_path / "log", cwd=tmp_path)


async def reaches(read, **fields):
    async with asyncio.timeout(60):
        while [getattr(await read(), name) for name in fields] != list(fields.values()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def test_after_a_kill_it_resumes_and_skips_no_prompt(collect, client, monkeypatch, tmp_path):
    flags = "--batch-groups", 2, "--epochs", 1, "--state", "state"
    monkeypatch.setenv("HANG", "0 2")
    async with collect(*flags):
        await reaches(client.queue, usable=2, open=2)
    monkeypatch.delenv("HANG")
    async with collect(*flags) as process:
        reports = [await client.cut(name, 2, timeout=60) for name in "abc"]
        assert await process.wait() == 0
    assert sorted(id for report in reports for id in report.prompt_ids) == list("012345")
    assert (await client.queue()).open == 0
    assert "8 rollouts" in (tmp_path / "log").read_text()


async def test_a_run_that_skipped_a_prompt_does_not_end_as_a_success(collect, client, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"id": "lacks its text"}\n' + prompts.read_text())
    async with collect("--batch-groups", 4, "--epochs", 1, "--concurrency", 1) as process:
        assert await process.wait() == 1
    last = (tmp_path / "log").read_text().splitlines()[-1]
    assert "kept failing: 1." in last
    assert "KeyError" in last
    assert (await client.queue()).usable == 6


async def test_it_runs_evals_as_the_version_moves_and_stops_cleanly(collect, client, router, fake):
    flags = "--eval-prompts", "prompts.jsonl", "--eval-every", 2, "--eval-sampling", '{"max_tokens": 3}'
    async with collect("--batch-groups", 1, "--sampling", '{"temperature": 0.5}', *flags) as process:
        await reaches(client.queue, usable=2)
        await reaches(lambda: client.eval("default-0"), finished=6)
        for version in (1, 2):
            await client.push_weights("new", version)
        async with asyncio.timeout(60):
            while len(ok(await router.http.get("/evals"))["evals"]) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        report = await client.eval("default-2", timeout=60)
        process.terminate()
        assert await process.wait() == 128 + signal.SIGTERM
    assert (report.step, report.metrics["version/min"], report.metrics["length/max"]) == (2, 2, 3)
    assert {request["sampling_params"]["temperature"] for request in fake.requests} == {0.5}


@pytest.mark.parametrize(
    ("lines", "agent", "flags", "message"),
    [
        ("{}\n\n{oops}", "operator:add", [], "line 3"),
        ('{"seed": 1}\n{"text": "Hi"}', "{url}", [], "line 2: A task app's prompt needs"),
        ("{}", "no_such_module:agent", [], "No module named"),
        ("{}", "json:no_such_function", [], "no_such_function"),
        ("{}", "json", [], "two arguments"),
        ("{}", "operator:add", ["--sampling", "{"], "--sampling: Invalid JSON"),
        ("{}", "operator:add", ["--group-size", "0"], "--group-size"),
    ],
)
async def test_a_mistake_is_one_line_before_any_work(router, tmp_path, lines, agent, flags, message):
    (tmp_path / "prompts").write_text(lines)
    arguments = tmp_path / "prompts", agent.format(url=router.url), "--url", router.url, "--batch-groups", 1, *flags
    async with running(sys.executable, "-m", "router", "collect", *arguments, log=tmp_path / "log") as process:
        assert await process.wait() == 1
    [line] = (tmp_path / "log").read_text().splitlines()
    assert message in line
    assert not ok(await router.http.get("/sessions"))["sessions"]
