"""The compose files as docker-compose reads them, and their commands without containers. No image is built."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.harness import RouterProcess, user
from tests.real.sglang_server import FOLDER
from tests.servers import PASSWORD, ROOT, program

FILES = ["compose.yaml", "compose.cpu.yaml", "compose.scaled.yaml"]
SECRETS = {"ROLLOUT_ROUTER_ADMIN_KEY": "admin-secret", "POSTGRES_PASSWORD": PASSWORD}
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()


def compose(file, **variables):
    command = [program("bin/docker-compose"), "--file", ROOT / "docker" / file, "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def services(file, **variables):
    result = compose(file, **SECRETS, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("file", FILES)
def test_it_needs_the_admin_key(file):
    result = compose(file, POSTGRES_PASSWORD=PASSWORD)
    assert result.returncode
    assert "ROLLOUT_ROUTER_ADMIN_KEY" in result.stderr


@pytest.mark.parametrize("file", FILES)
def test_only_the_front_is_published_and_a_drain_has_time_to_end(file):
    found = services(file)
    assert [name for name, service in found.items() if "ports" in service] in (["router"], ["nginx"])
    for router in (service for name, service in found.items() if name.startswith("router")):
        minutes, seconds = map(int, re.fullmatch(r"(\d+)m(\d+)s", router["stop_grace_period"]).groups())
        assert 60 * minutes + seconds > int(router["environment"]["ROLLOUT_ROUTER_DRAIN_TIMEOUT"]) + 10
        assert {volume["target"] for volume in router["volumes"]} == {"/data", "/checkpoints"}
        assert router["build"]["context"] == str(ROOT)


def test_nginx_knows_every_replica():
    listed = re.findall(r"^server (\S+):8000", (ROOT / "docker/replicas.conf").read_text(), re.MULTILINE)
    assert listed == [name for name in services("compose.scaled.yaml") if name.startswith("router")]


def test_sglang_is_the_tested_release_and_takes_its_flags():
    sglang = services("compose.yaml", GPUS="2")["sglang"]
    [pin] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["sglang"]
    assert sglang["image"] == "lmsysorg/sglang:v" + pin.partition("==")[2]
    script = """
import argparse
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
options = parser.parse_args()
assert options.incremental_streaming_output and options.tp_size == 2
"""
    environment = os.environ | {"PYTHONPATH": str(FOLDER / "shim"), "SGLANG_USE_CPU_ENGINE": "1"}
    subprocess.run([FOLDER / "venv/bin/python", "-c", script, *sglang["command"]], env=environment, check=True)


async def test_a_replica_serves_and_passes_its_health_check_in_its_environment(postgres, model_dir, fake, tmp_path):
    variables = dict(re.findall(r"^ENV (ROLLOUT\w+)=(\S+)", DOCKERFILE, re.MULTILINE))
    variables |= services("compose.scaled.yaml", MODEL=str(model_dir))["router-1"]["environment"]
    place = postgres.new_database().partition("@")[2]
    variables |= {
        "ROLLOUT_ROUTER_HOST": "127.0.0.1",
        "ROLLOUT_ROUTER_DATA_DIR": str(tmp_path),
        "ROLLOUT_ROUTER_ENGINE": fake.url,
        "ROLLOUT_ROUTER_DATABASE": variables["ROLLOUT_ROUTER_DATABASE"].replace("postgres/router", place),
    }
    _, *check = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.MULTILINE)[1])

    async def healthy():
        port = {"ROLLOUT_ROUTER_PORT": str(router.http.base_url.port)}
        return await (await asyncio.create_subprocess_exec(sys.executable, *check, env=os.environ | port)).wait() == 0

    async with RouterProcess("--engine-wait", 0, env=os.environ | variables) as router:
        router.http.headers["x-api-key"] = SECRETS["ROLLOUT_ROUTER_ADMIN_KEY"]
        session = await router.session()
        await session.chat([user("Hi")])
        assert await healthy()
        await fake.stop()
        await session.post([user("Hi")])
        assert not await healthy()
    assert list(tmp_path.iterdir()) == []
