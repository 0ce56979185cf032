"""synth-ai's own maths task app, unmodified, fills a batch through the collector."""

import os
from pathlib import Path

import pytest

from router.client import AsyncClient, Invalid
from router.collector import AsyncCollector, TaskApp
from tests.fake_sglang import FakeSGLang, Reply, assert_exact
from tests.harness import Router
from tests.router.collector.processes import EXAMPLES, submit, task_app

PYTHON = Path(os.environ.get("TASK_APP_DIR", "~/.cache/rollout-router/task-app")).expanduser().absolute() / "bin/python"
KEY = "first-half-second-half"


@pytest.fixture
async def app_url(tmp_path):
    """Left to its defaults, it listens on every interface, writes under / and downloads its problems."""
    environment = {
        "HOME": str(tmp_path),
        "ENVIRONMENT_API_KEY": KEY,
        "MATH_MODAL_DATASET_DIR": str(tmp_path / "volume"),
        "MATH_DATASET_LOCAL_TRAIN_FILE": str(EXAMPLES / "math_problems.jsonl"),
        "HF_HUB_OFFLINE": "1",
    }
    command = PYTHON, "-m", "examples.rl.task_app.math_task_app"
    async with task_app(*command, log=tmp_path / "app.log", env=environment, cwd=tmp_path) as url:
        yield url


async def test_it_fills_a_batch_and_its_errors_are_no_rewards(app_url, model_dir, tmp_path):
    with pytest.raises(Invalid, match="refuses the key"):
        await TaskApp(app_url, key="wrong").__aenter__()
    async with (
        FakeSGLang(model_dir) as fake,
        Router(model=model_dir, engine=[fake.url], data_dir=tmp_path / "data") as router,
        AsyncClient(router.url) as client,
    ):
        fake.replies += [submit(2), submit(7), Reply(status=400), submit(5), submit(""), "No call."]
        plan = {"group_size": 3, "batch_groups": 2, "concurrency": 3, "epochs": 1, "sampling": {"temperature": 0.7}}
        async with AsyncCollector(client, range(2), TaskApp(app_url, key=KEY), **plan) as collector:
            batch = await collector.batch("b")
    assert [sorted(batch.rewards[:2]), sorted(batch.rewards[2:])] == [[0, 1], [-1, -0.5, 1]]
    assert batch.metrics["rollouts/failed"] == 1
    assert "reported an error" in collector.progress.last_failure
    assert {request["sampling_params"]["temperature"] for request in fake.requests} == {0.7}
    for sample in batch:
        assert_exact(sample.arrays())
