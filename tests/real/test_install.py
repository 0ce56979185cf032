"""The package, installed outside the checkout as a user would, does the main job."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.harness import RouterProcess, ok
from tests.replay import replay

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def install(folder, requirement):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(
        folder / "venv/bin/pip",
        "install",
        "-q",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        requirement,
        cwd=folder,
    )
    return folder / "venv/bin"


@pytest.fixture
def from_wheel(tmp_path):
    """Without the extra `local`."""
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    return install(tmp_path, str(next(tmp_path.glob("*.whl"))))


@pytest.fixture
def from_git(tmp_path):
    """With the extra `local`, from a repository that holds the working tree."""
    repository = tmp_path / "repository"
    for name in ("engines", "router", "sessions"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", *command, cwd=repository)
    yield install(tmp_path, f"rollout-router[local] @ git+file://localhost{repository}")
    shutil.rmtree(tmp_path / "venv")


async def assert_quickstart_replays(bin, folder, model, *flags):
    async with RouterProcess(*flags, command=[bin / "rollout-router"], cwd=folder) as router:
        printed = await asyncio.to_thread(run, sys.executable, ROOT / "examples/quickstart.py", router.url, cwd=folder)
        [session] = ok(await router.http.get("/sessions?state=finished"))["sessions"]
        [sample] = ok(await router.http.get(f"/sessions/{session['session_id']}/samples?format=json"))["samples"]
    assert f"One sample of {len(sample['tokens'])} tokens" in printed
    assert np.abs(replay(model, sample) - sample["logprobs"]).max() < 1e-3


async def test_the_wheel_works_against_sglang_without_torch(from_wheel, sglang_url, reference_model, tmp_path):
    assert not list(from_wheel.parent.glob("lib/*/site-packages/torch"))
    await assert_quickstart_replays(from_wheel, tmp_path, reference_model, "--engine", sglang_url)


async def test_an_install_from_git_works_on_the_embedded_engine(from_git, reference_model, tmp_path):
    await assert_quickstart_replays(from_git, tmp_path, reference_model)
