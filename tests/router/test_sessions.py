import asyncio
import json

import numpy as np
import pytest
import safetensors.numpy

from tests.fake_sglang import Reply, assert_exact
from tests.harness import ok, refused, until, user

HI = [user("Hi")]


async def test_a_session_needs_no_body_and_gives_its_base_url(router):
    created = ok(await router.http.post("/sessions"))
    assert created["base_url"] == f"{router.url}/sessions/{created['session_id']}/v1"
    assert created["sampling"] == {"temperature": 1, "top_p": 1, "top_k": -1}


async def test_base_url_has_the_public_origin(start_router):
    router = await start_router(public_url="https://router.example/", admin_key="key")
    session = await router.session()
    assert session.base_url == f"https://router.example/sessions/{session.id}/v1"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ('{"temprature": 1}', "temprature"),
        ('{"temperature": "0.7"}', "temperature"),
        ('{"temperature": true}', "temperature"),
        ('{"temperature": NaN}', "temperature"),
        ('{"temperature": 1e999}', "temperature"),
        ('{"temperature": -0.1}', "temperature"),
        ('{"top_p": 0}', "top_p"),
        ('{"top_p": 1.01}', "top_p"),
        ('{"top_k": 0}', "top_k"),
        ('{"top_k": -2}', "top_k"),
        ('{"top_k": 20.5}', "top_k"),
        ('{"top_k": true}', "top_k"),
        ('{"top_k": "40"}', "top_k"),
        ('{"top_k": 4097}', "top_k"),
        ('{"evaluation": 1}', "evaluation"),
        ('{"evaluation": "true"}', "evaluation"),
        ('{"evaluation": null}', "evaluation"),
        ('{"max_seq_len": 0}', "max_seq_len"),
        ('{"metadata": []}', "metadata"),
        ('{"metadata": {"a": [NaN]}}', "metadata"),
        ('{"metadata": {"a": ' + "[" * 70 + "]" * 70 + "}}", "metadata"),
        ("[]", None),
        ("{", None),
        (b'{"metadata": {"a": "\xff"}}', None),
    ],
)
async def test_creation_is_strict(router, body, param):
    assert refused(await router.http.post("/sessions", content=body), 400)["param"] == param
    assert ok(await router.http.get("/sessions"))["sessions"] == []


async def test_a_whole_float_is_an_integer_top_k(router):
    session = await router.session(top_k=40.0)
    assert json.dumps((await session.inspect())["settings"]["top_k"]) == "40"


async def test_a_body_saved_with_a_byte_order_mark_is_read(router):
    created = ok(await router.http.post("/sessions", content=b'\xef\xbb\xbf{"temperature": 0.5}\r\n'))
    assert created["sampling"]["temperature"] == 0.5


async def test_creation_honours_an_idempotency_key_across_a_restart(router):
    async def create(**settings):
        return await router.http.post("/sessions", json=settings, headers={"idempotency-key": "k"})

    first, racing = map(ok, await asyncio.gather(create(top_k=5), create(top_k=5)))
    await router.restart()
    assert first == racing == ok(await create(top_k=5))
    refused(await create(top_k=6), 409, "idempotency_key_reused")


async def test_inspection_shows_each_turn(router, fake):
    session = await router.session(temperature=0.5, metadata={"task": 7})
    fake.replies += ["Hello", "Bye"]
    await session.chat([*HI, await session.chat(HI), user("Go")], top_k=3)
    seen = await session.inspect()
    assert (seen["state"], seen["metadata"], seen["settings"]["temperature"]) == ("open", {"task": 7}, 0.5)
    assert [(turn["parent"], turn["messages"], turn["reply"]["content"]) for turn in seen["turns"]] == [
        (None, HI, "Hello"),
        (0, [user("Go")], "Bye"),
    ]
    assert seen["turns"][1]["sampling"] == {"temperature": 0.5, "top_p": 1, "top_k": 3}
    assert (seen["turns"][1]["finish_reason"], seen["turns"][1]["branch_reason"]) == ("stop", None)


async def test_sessions_are_listed_in_pages_by_state(router):
    sessions = [await router.session() for _ in range(5)]
    await sessions[1].finish(error="crashed")
    listed, query = [], {"state": "open", "limit": 2}
    for _ in range(2):
        page = ok(await router.http.get("/sessions", params=query))
        listed += page["sessions"]
        query["cursor"] = page["next_cursor"]
    assert query["cursor"] is None
    assert [each["session_id"] for each in listed] == [each.id for each in sessions if each is not sessions[1]]
    assert len(ok(await router.http.get("/sessions?state=&cursor="))["sessions"]) == 5
    assert refused(await router.http.get("/sessions?state=done"), 400)["param"] == "state"


async def test_finishing_gives_every_sample_the_reward_and_closes_the_session(router):
    session = await router.session(metadata={"task": 7, "try": 1})
    await session.chat(HI)
    await session.chat([user("A summary")])
    outcome = {"reward": 0.5, "components": {"format": 1}, "metadata": {"try": 2}}
    assert (await session.finish(**outcome))["state"] == (await session.finish(**outcome))["state"] == "finished"
    refused(await router.http.post(f"{session.path}/finish", json={"reward": 1}), 409, "already_finished")
    refused(await session.post(HI), 403, "session_finished")
    expected = {"session_id": session.id, "reward": 0.5, "advantage": None, "metadata": {"task": 7, "try": 2}}
    assert [{name: sample[name] for name in expected} for sample in await session.samples()] == [expected] * 2


@pytest.mark.parametrize(
    "body", ["{}", '{"reward": NaN}', '{"reward": "1"}', '{"reward": true}', '{"reward": 1, "error": "x"}']
)
async def test_a_bad_outcome_leaves_the_session_open(router, session, body):
    refused(await router.http.post(f"{session.path}/finish", content=body), 400)
    await session.chat(HI)


async def test_a_session_with_no_model_call_fails_whatever_its_reward(session):
    finished = await session.finish(reward=0)
    assert (finished["state"], finished["reward"]) == ("failed", None)
    assert "no model call" in finished["error"]


@pytest.mark.parametrize(("recovers", "state"), [(False, "failed"), (True, "finished")])
async def test_a_session_whose_last_call_met_an_outage_fails(session, fake, recovers, state):
    history = [*HI, await session.chat(HI), user("On")]
    fake.replies.append(Reply(null_logprob=1))
    assert fake.url in refused(await session.post(history), 502)["message"]
    if recovers:
        await session.chat(history)
    assert (await session.finish(reward=0))["state"] == state
    assert (await session.inspect())["turn_count"] == 1 + recovers


async def test_a_restart_after_the_last_call_fails_a_session_unless_no_call_can_have_been_lost(router):
    doubtful, vouched_for, continued = sessions = [await router.session() for _ in range(3)]
    replies = [await session.chat(HI) for session in sessions]
    await router.restart()
    await continued.chat([*HI, replies[2], user("On")])
    assert (await doubtful.finish(reward=0))["state"] == "failed"
    assert (await vouched_for.finish(reward=0, all_calls_answered=True))["state"] == "finished"
    assert (await continued.finish(reward=0))["state"] == "finished"


@pytest.mark.parametrize(("ending", "status"), [("finish", 403), ("delete", 404)])
async def test_ending_a_session_aborts_its_turn_at_the_engine(router, session, fake, ending, status):
    await session.chat(HI)
    fake.replies.append(Reply(gate=asyncio.Event()))
    turn = asyncio.create_task(session.post([user("Slow")]))
    await fake.wait_for(2)
    if ending == "finish":
        assert (await session.finish(reward=1))["state"] == "finished"
        assert len(await session.samples()) == 1
    else:
        assert (await router.http.delete(session.path)).status_code == 204
    refused(await turn, status)
    await until(lambda: fake.aborted)
    assert fake.aborted == [fake.requests[1]["rid"]]


async def test_a_deleted_session_is_unknown_on_every_route(router, session):
    await session.chat(HI)
    await router.http.delete(session.path)
    for method, path in [("GET", ""), ("DELETE", ""), ("GET", "/samples"), ("POST", "/finish"), ("GET", "/v1/models")]:
        response = await router.http.request(method, session.path + path, json={"reward": 1})
        refused(response, 404, "session_not_found")


async def state_after(session, seconds):
    await asyncio.sleep(seconds)
    return (await session.inspect())["state"]


async def expiry(session):
    async with asyncio.timeout(20):
        while await state_after(session, 0.05) == "open":
            pass


async def test_an_idle_session_fails_and_keeps_its_samples(start_router):
    router = await start_router(idle_timeout=0.3)
    session = await router.session()
    await session.chat(HI)
    await expiry(session)
    refused(await session.post(HI), 403)
    finished = await session.finish(reward=0)
    assert finished["state"] == "failed"
    assert "idle" in finished["error"]
    assert len(await session.samples()) == 1


async def test_a_turn_in_flight_is_not_idleness(start_router, fake):
    router = await start_router(idle_timeout=0.3)
    busy, gate = await router.session(), asyncio.Event()
    fake.replies.append(Reply(gate=gate))
    turn = asyncio.create_task(busy.chat(HI))
    await fake.wait_for(1)
    await expiry(await router.session())
    gate.set()
    await turn


@pytest.mark.parametrize("outage", ["pause", "downtime"])
async def test_an_outage_is_not_idleness(start_router, outage):
    router = await start_router(idle_timeout=1)
    session = await router.session()
    await (router.http.post("/weights/pause") if outage == "pause" else router.stop())
    await asyncio.sleep(1.3)
    await (router.http.post("/weights/resume", json={"version": 1}) if outage == "pause" else router.start())
    assert await state_after(session, 0.15) == "open"


async def test_a_nearly_full_disk_refuses_only_new_sessions(router, session, monkeypatch):
    monkeypatch.setattr("sessions.store.backend.RESERVE", 2**70)
    response = await router.http.post("/sessions")
    refused(response, 503, "disk_full")
    assert "retry-after" in response.headers
    await session.chat(HI)
    assert (await session.finish(reward=1))["state"] == "finished"
    assert (await router.http.delete(session.path)).status_code == 204


async def test_safetensors_holds_the_same_samples_as_json(router, session):
    reply = await session.chat(HI, top_k=3)
    await session.chat([*HI, reply, user("Left")], temperature=0.5)
    await session.chat([*HI, reply, user("Right")], top_p=0.5)
    samples = await session.samples()
    tensors = safetensors.numpy.load((await router.http.get(f"{session.path}/samples")).content)
    types = {"tokens": "int32", "loss_mask": "uint8", "logprobs": "float32", "temperatures": "float32"}
    types |= {"versions": "int32", "mask_sizes": "int32", "mask_ids": "int32"}
    assert {name: array.dtype.name for name, array in tensors.items()} == types | {"offsets": "int64", "info": "uint8"}
    for name, kind in types.items():
        assert np.array_equal(tensors[name], np.array(samples[0][name] + samples[1][name], kind))
    assert tensors["offsets"].tolist() == [0, len(samples[0]["tokens"]), len(tensors["tokens"])]
    assert json.loads(tensors["info"].tobytes()) == [
        {name: value for name, value in sample.items() if name not in types} for sample in samples
    ]
    for sample in samples:
        assert_exact(sample)
        untrained = np.array(sample["loss_mask"]) == 0
        for name, filler in {"logprobs": 0, "temperatures": 1, "versions": -1, "mask_sizes": 0}.items():
            assert set(np.array(sample[name])[untrained]) == {filler}


async def test_a_session_with_no_turn_has_no_samples(router, session):
    assert await session.samples() == []
    tensors = safetensors.numpy.load((await router.http.get(f"{session.path}/samples")).content)
    assert (tensors["offsets"].tolist(), len(tensors["tokens"])) == ([0], 0)
