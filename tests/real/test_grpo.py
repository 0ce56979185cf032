"""examples/grpo.py for two steps, on the real model, with the embedded engine."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.harness import RouterProcess, ok, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


async def start(folder, *arguments):
    """It runs in `folder`, which also holds its temporary files."""
    environment = os.environ | {"TMPDIR": str(folder)}
    command = [sys.executable, EXAMPLE, *arguments]
    return await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, cwd=folder, env=environment)


async def test_the_trainer_steps_on_exact_logprobs_and_waits_for_its_last_eval(tmp_path):
    async with RouterProcess("--data-dir", tmp_path / "data", "--log-level", "warning") as router:
        trainer = await start(tmp_path, "--steps", "2", "--url", router.url)
        try:
            output, _ = await asyncio.wait_for(trainer.communicate(), 600)
        finally:
            if trainer.returncode is None:
                trainer.kill()
                await trainer.communicate()
        assert trainer.returncode == 0
        first, last = [ok(await router.http.get(f"/evals/grpo-1-{step}")) for step in (0, 2)]
        batches = ok(await router.http.get("/batches"))["batches"]
    assert json.loads(output.splitlines()[-1]) == {
        "eval_before": first["metrics"]["reward/mean"],
        "eval_after": last["metrics"]["reward/mean"],
        "max_logprob_gap": pytest.approx(0, abs=1e-3),
    }
    for report, version in [(first, 1), (last, 3)]:
        metrics = report["metrics"]
        assert (report["finished"], report["closed"], metrics["rollouts/failed"]) == (46, False, 0)
        assert metrics["version/min"] == metrics["version/max"] == version
    assert [(batch["version"], batch["metrics"]["rollouts/trained"]) for batch in batches] == [(1, 32), (2, 32)]
    assert all(batch["acknowledged"] for batch in batches)
    assert (tmp_path / "grpo.png").read_bytes().startswith(b"\x89PNG")


async def test_a_trainer_that_is_stopped_leaves_neither_its_router_nor_its_files(tmp_path):
    trainer = await start(tmp_path)
    try:
        await until(lambda: any(tmp_path.glob("*/checkpoints")), seconds=300)
        children = psutil.Process(trainer.pid).children()
    finally:
        trainer.send_signal(signal.SIGTERM)
        await trainer.communicate()
    assert children
    assert not any(child.is_running() for child in children)
    assert not [*tmp_path.glob("*/checkpoints"), *tmp_path.glob("*/data")]
