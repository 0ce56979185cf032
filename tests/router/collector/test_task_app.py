import asyncio
import os
import sys

import httpx
import pytest
from aiohttp import web

from router.client import Invalid, Unreachable
from router.collector import AsyncCollector, TaskApp
from tests.fake_sglang import Reply
from tests.harness import SSL, ok, user
from tests.router.collector.processes import EXAMPLES, submit, task_app

KEY = "first-half-second-half"
ONCE = {"group_size": 2, "batch_groups": 1, "epochs": 1}


def scored(info=None, **more):
    metrics = {"mean_return": -1, "outcome_score": 0.25, "events_score": None}
    return web.json_response({"trajectories": [{"steps": [{"info": info}]}], "metrics": metrics, **more})


class App:
    """Makes one model call, then gives its `answer`."""

    def __init__(self, router):
        self.router = router
        self.requests = []
        self.answer = lambda request: scored({"error": None})

    async def handle(self, request):
        if request.path == "/health":
            return web.json_response({"authorized": request.headers.get("x-api-key") == KEY, "prefix": KEY[:11]})
        self.requests.append(await request.json())
        url = self.requests[-1]["policy"]["config"]["inference_url"]
        ok(await self.router.http.post(f"{url}/chat/completions", json={"messages": [user("Hi")]}))
        if self.answer is None:
            await asyncio.Event().wait()
        return self.answer(request) or web.Response()


@pytest.fixture
async def app(router):
    app = App(router)
    app.runner = web.ServerRunner(web.Server(app.handle, handler_cancellation=True))
    await app.runner.setup()
    await web.TCPSite(app.runner, "127.0.0.1", 0).start()
    app.url = f"http://127.0.0.1:{app.runner.addresses[0][1]}"
    yield app
    await app.runner.cleanup()


async def test_it_is_told_the_task_and_the_sampling_and_its_score_is_the_reward(client, app):
    prompts, sampling = [{"id": "a", "seed": 7.0, "split": "test"}], {"top_p": 0.9, "max_new_tokens": 9}
    agent = TaskApp(app.url, key=KEY, policy={"effort": "low"})
    async with AsyncCollector(client, prompts, agent, **ONCE, sampling=sampling, drop_zero_variance=False) as collector:
        batch = await collector.batch("b")
    config = app.requests[0]["policy"]["config"]
    assert app.requests[0]["env"] == {"seed": 7, "config": {"split": "test"}}
    assert [config[name] for name in ("temperature", "top_p", "max_tokens", "effort")] == [1, 0.9, 9, "low"]
    assert (batch.rewards.tolist(), batch.metrics["reward/components/outcome"]) == ([-1, -1], 0.25)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda _: scored({"error": {"code": "inference_upstream_error"}}), "inference_upstream_error"),
        (lambda _: scored({"error": ""}), "reported an error"),
        (lambda _: scored(aborted=True), "aborted"),
        (lambda _: scored(metrics={"mean_return": None}), "mean_return"),
        (lambda _: web.json_response({"expected": KEY[:11]}, status=401), "status 401"),
        (lambda _: web.Response(text="<html>"), "DecodeError"),
        (lambda request: request.transport.close(), "ReadError"),
        (None, "ran for more than"),
    ],
)
async def test_its_fault_is_a_failed_rollout(client, router, app, caplog, answer, cause):
    app.answer, seconds = answer, 60 if answer else 0.2
    async with AsyncCollector(client, [0], TaskApp(app.url, key=KEY), **ONCE, rollout_timeout=seconds) as collector:
        await collector.wait()
    sessions = ok(await router.http.get("/sessions"))["sessions"]
    assert {(each["state"], cause in each["error"]) for each in sessions} == {("failed", True)}
    assert KEY[:11] not in caplog.text


async def test_a_wrong_key_or_url_is_refused_before_any_work(client, app):
    with pytest.raises(Invalid, match="refuses the key") as caught:
        await AsyncCollector(client, [0], app.url, **ONCE).__aenter__()
    assert KEY[:11] not in str(caught.value)
    await app.runner.cleanup()
    with pytest.raises(Unreachable, match="does not answer"):
        await AsyncCollector(client, [0], app.url, **ONCE).__aenter__()
    assert (await client.queue()).open == 0


async def test_the_example_app_scores_logs_and_guards(client, fake, tmp_path):
    command, log = (sys.executable, EXAMPLES / "math_task_app.py"), tmp_path / "log"
    fake.replies += [submit("0.5"), submit("$2/4$"), submit("7" * 500), submit(""), "No call.", Reply(status=400)]
    fake.replies += [submit("1 - 1/2"), submit("}{"), submit("9^{9^{9^9}}")]
    async with task_app(*command, log=log, env=os.environ | {"ROLLOUT_ROUTER_TASK_APP_KEY": KEY}) as url:
        plan = ONCE | {"group_size": 9, "sampling": {"max_tokens": 600}}
        async with AsyncCollector(client, [18], TaskApp(url, key=KEY), **plan) as collector:
            batch = await collector.batch("b")
        async with httpx.AsyncClient(base_url=url, verify=SSL, trust_env=False) as stranger:
            assert (await stranger.post("/rollout", json={})).status_code == 401
            assert (await stranger.get("/health/rollout")).json() == {"status": "healthy", "authorized": False}
    assert sorted(batch.rewards) == [0, 0, 0.1, 0.1, 0.1, 0.1, 1, 1]
    keys = "reward/components/events", "reward/components/outcome", "rollouts/failed"
    assert [batch.metrics[key] for key in keys] == [0.75, 0.25, 1]
    assert all("math_submit" in request["sampling_params"]["structural_tag"] for request in fake.requests)
    lines = [line for line in log.read_text().splitlines() if "seed=18" in line]
    assert (len(lines), max(map(len, lines)) < 160, "math_submit(" in "".join(lines)) == (9, True, True)
