import pytest

from tests.fake_sglang import assert_exact
from tests.harness import refused, user

HI = [user("Hi")]


def sent(fake):
    request = fake.requests[-1]
    sampling = request["sampling_params"]
    return sampling["temperature"], sampling["top_p"], sampling["top_k"], bool(request.get("return_sampling_mask"))


@pytest.mark.parametrize(
    ("settings", "asked", "expected"),
    [
        ({}, {}, (1, 1, -1, False)),
        ({}, {"temperature": 0.3}, (0.3, 1, -1, False)),
        ({"temperature": 0.7, "top_p": 0.9, "top_k": 40}, {}, (0.7, 0.9, 40, True)),
        ({"temperature": 0.7, "top_k": 40}, {"temperature": None, "top_p": None, "top_k": None}, (0.7, 1, 40, True)),
        ({"temperature": 0.7, "top_k": 40}, {"temperature": 0.7, "top_p": 0.5, "top_k": 5.0}, (0.7, 0.5, 5, True)),
        ({"top_p": 0.5, "top_k": 40}, {"top_p": 1, "top_k": -1}, (1, 1, -1, False)),
        ({"top_p": 0.9}, {}, (1, 0.9, 2048, True)),
        ({}, {"min_p": 0.1}, (1, 1, 2048, True)),
        ({"temperature": 0}, {}, (0, 1, 2048, True)),
        ({}, {"frequency_penalty": 0, "repetition_penalty": 1, "logit_bias": {"5": 0}}, (1, 1, -1, False)),
        ({}, {"return_sampling_mask": True, "return_routed_experts": True}, (1, 1, -1, False)),
        ({"top_k": 5}, {"return_sampling_mask": False}, (1, 1, 5, True)),
        ({"evaluation": True, "temperature": 0.7, "top_p": 0.9}, {"temperature": 0.1}, (0.1, 0.9, -1, False)),
        ({"evaluation": True, "top_k": 5000}, {}, (1, 1, 5000, False)),
    ],
)
async def test_the_engine_gets_the_request_else_the_session_else_the_default(router, fake, settings, asked, expected):
    session = await router.session(**settings)
    await session.chat(HI, **asked)
    assert sent(fake) == expected
    [sample] = await session.samples()
    assert_exact(sample)
    assert [size > 0 for size in sample["mask_sizes"]] == [expected[3] and loss == 1 for loss in sample["loss_mask"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("temperature", [0, 1, 0.7000001])
async def test_a_wrong_training_temperature_is_refused_before_anything_happens(router, fake, temperature, stream):
    session = await router.session(temperature=0.7)
    before = await session.inspect()
    error = refused(await session.post(HI, temperature=temperature, stream=stream), 400, "temperature_mismatch")
    assert f"temperature {float(temperature)} " in error["message"]
    assert "temperature 0.7." in error["message"]
    assert (fake.requests, await session.inspect()) == ([], before)


async def test_the_flag_registers_a_temperature_for_training_sessions_that_give_none(start_router, fake):
    router = await start_router(temperature=0.6)
    refused(await (await router.session()).post(HI, temperature=1), 400, "temperature_mismatch")
    for settings, expected in [({}, 0.6), ({"temperature": 0.9}, 0.9), ({"evaluation": True}, 1)]:
        await (await router.session(**settings)).chat(HI)
        assert sent(fake)[0] == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [("frequency_penalty", 0.5), ("presence_penalty", -1), ("repetition_penalty", 1.1), ("logit_bias", {"7": 2})],
)
async def test_what_a_trainer_cannot_replay_is_only_for_evaluation(router, session, fake, name, value):
    assert refused(await session.post(HI, **{name: value}), 400)["param"] == name
    await (await router.session(evaluation=True)).chat(HI, **{name: value})
    [request] = fake.requests
    assert request["sampling_params"][name] == value


async def test_the_cap_on_top_k_is_shown_and_recorded(router):
    session = await router.session(top_p=0.9)
    await session.chat(HI)
    expected = {"temperature": 1, "top_p": 0.9, "top_k": 2048}
    assert session.created["sampling"] == (await session.inspect())["turns"][0]["sampling"] == expected


async def test_a_greedy_token_is_its_own_mask_at_temperature_one(router):
    session = await router.session(temperature=0)
    await session.chat(HI)
    [sample] = await session.samples()
    assert sample["mask_sizes"] == sample["loss_mask"]
    assert sample["mask_ids"] == sample["tokens"][-sum(sample["loss_mask"]) :]
    assert (set(sample["logprobs"]), set(sample["temperatures"])) == ({0}, {1})


@pytest.mark.parametrize(
    "asked", [{"logit_bias": {"49152": 1}}, {"logit_bias": {"-1": 1}}, {"stop_token_ids": [49152]}]
)
async def test_an_id_outside_the_vocabulary_never_reaches_the_engine(router, fake, asked):
    session = await router.session(evaluation=True)
    assert "vocabulary" in refused(await session.post(HI, **asked), 400)["message"]
    assert fake.requests == []
