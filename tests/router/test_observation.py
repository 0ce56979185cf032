"""Metrics and logs."""

import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from router.logs import _Formatter
from tests.fake_sglang import Reply
from tests.harness import RouterProcess, ok, refused, user

HI = [user("Hi")]


async def scrape(router):
    families = text_string_to_metric_families((await router.http.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    assert all(sample.name.startswith("rollout_router_") for sample in samples)
    return {(each.name.removeprefix("rollout_router_"), *each.labels.values()): each.value for each in samples}


async def test_metrics_count_what_happened(router, fake):
    before = await scrape(router)
    session = await router.session(temperature=0.5)
    fake.replies += [Reply("one two three four", abort_after=3)]
    usage = ok(await session.post(HI))["usage"]
    await session.post(HI, stream=True)
    await session.post(HI, {"x-stainless-retry-count": "1"})
    refused(await session.post(HI, temperature=1), 400)
    refused(await router.http.get("/sessions/none"), 404)
    ok(await router.http.post("/v1/chat/completions", json={"messages": HI}))
    for _ in range(2):
        await session.finish(reward=1)
    ok(await router.http.post("/groups", json={"size": 2, "queue": 'a"\\b'}))
    after = await scrape(router)
    expected = {
        ("turns_total",): 2,
        ("tokens_total", "prompt"): 2 * usage["prompt_tokens"],
        ("tokens_total", "sampled"): usage["completion_tokens"] + fake.reply_length,
        ("branches_total", "repeated"): 1,
        ("refusals_total", "temperature_mismatch"): 1,
        ("refusals_total", "session_not_found"): 1,
        ("unrecorded_calls_total",): 1,
        ("continued_replies_total",): 1,
        ("joined_retries_total",): 1,
        ("rollouts_total", "finished"): 1,
        ("turn_seconds_count",): 4,
        ("first_token_seconds_count",): 1,
        ("queue_groups", 'a"\\b', "open"): 1,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert after["engines", "healthy"] == 1
    assert after["store_seconds_count", "write"] > before["store_seconds_count", "write"]


@pytest.mark.parametrize("format", ["text", "json"])
async def test_each_rollout_is_one_short_line_without_secrets(model_dir, fake, tmp_path, format):
    flags = ["--model", model_dir, "--engine", fake.url, "--data-dir", tmp_path, "--log-format", format]
    async with RouterProcess(*flags) as router:
        solved, crashed = [await router.session() for _ in range(2)]
        await solved.chat(HI)
        await solved.finish(reward=0.5)
        await crashed.finish(error="The model said:\nsomething confidential")
    lines = [line for line in router.log.splitlines() if "rrs_" in line]
    assert not any(secret in router.log for secret in (solved.id, crashed.id, "confidential"))
    if format == "json":
        first, second = map(json.loads, lines)
        assert (first["session"], first["reward"], first["turns"], second["state"]) == (
            solved.id[:12],
            0.5,
            1,
            "failed",
        )
    else:
        assert f"message=rollout session={solved.id[:12]} state=finished reward=0.5 turns=1 " in lines[0]
        assert lines[1].endswith(' cause="the harness reported an error"')


@pytest.mark.parametrize("format", ["text", "json"])
@pytest.mark.parametrize("text", ["a\x1b[2J\nb", "a\x9b2J", "a\x7f", "a\u202eb", "a\u2028b", "a\udc80"])
def test_no_line_can_steer_a_terminal(format, text):
    line = _Formatter(format).format(logging.makeLogRecord({"msg": text, "levelname": "INFO"}))
    assert line.isprintable()
    assert text == (json.loads(line)["message"] if format == "json" else json.loads(line.partition("message=")[2]))
