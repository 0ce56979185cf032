"""The engine and the pool on real SGLang servers. Tiny random checkpoints make replies quick and versions differ."""

import asyncio
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from engines.errors import Misfit, NotReady, Rejected
from engines.pieces import join
from engines.pool import Pool
from engines.sglang import SGLangEngine
from tests.engines.rig import as_sample, ask, collect, states, until
from tests.real.sglang_server import SGLangServer
from tests.replay import replay
from tests.tiny_models import save_tiny_model

VOCAB_SIZE = 49152


class Fleet:
    """Two servers, one in each stream mode. Even versions are the launch weights, and odd ones the other checkpoint."""

    def __init__(self, folder, model_dir):
        self.paths = [str(save_tiny_model(folder / str(seed), model_dir, seed=seed)) for seed in (0, 1)]
        self.models = [AutoModelForCausalLM.from_pretrained(path).eval() for path in self.paths]
        self.tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
        launch = ("--model-path", self.paths[0])
        self.servers = [SGLangServer(*launch), SGLangServer(*launch, "--incremental-streaming-output")]

    def engine(self, server, **options):
        return SGLangEngine(server.url, **{"tokenizer": self.tokenizer, "vocab_size": VOCAB_SIZE} | options)

    async def pool(self, *servers):
        pool = Pool(tokenizer=self.tokenizer, vocab_size=VOCAB_SIZE, check_interval=0.5)
        for id, server in zip("ab", servers, strict=False):
            await pool.add(self.engine(server), id=id)
        return pool

    async def push(self, pool):
        update = await pool.load(self.paths[(pool.version + 1) % 2], pool.version + 1)
        assert not update.failed

    def assert_replays(self, request, reply):
        sample = as_sample(request, reply)
        even, odd = (replay(model, sample) for model in self.models)
        np.testing.assert_allclose(np.where(sample["versions"] % 2, odd, even), sample["logprobs"], atol=1e-3)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, model_dir):
    fleet = Fleet(tmp_path_factory.mktemp("weights"), model_dir)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        for server in fleet.servers:
            stack.callback(server.kill)
        for start in [threads.submit(server.start) for server in fleet.servers]:
            start.result()
        yield fleet


@pytest.fixture(params=[0, 1], ids=["cumulative", "incremental"])
def server(fleet, request):
    return fleet.servers[request.param]


@pytest.fixture
async def pool(fleet, server):
    pool = await fleet.pool(server)
    yield pool
    await pool.close()


async def draw(pool, request, session="s"):
    return join(await collect(pool.generate(request, session=session)))


async def call(server, path, body=None):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        return await client.request("GET" if body is None else "POST", server.url + path, json=body)


async def under_way(pool, requests):
    """Start the requests, and return their result to come once the server is some way into them."""
    turns = asyncio.gather(*(draw(pool, request, str(number)) for number, request in enumerate(requests)))
    await asyncio.sleep(0.1)
    await draw(pool, ask(max_new_tokens=10))
    return turns


def long_requests(count, **fields):
    kinds = [(stream, masks) for stream in (False, True) for masks in (False, True)]
    return [
        ask(max_new_tokens=count, stream=stream, masks=masks, top_k=20 if masks else -1, **fields)
        for stream, masks in kinds
    ]


async def test_every_kind_of_draw_replays(fleet, pool):
    settings = [{}, {"temperature": 1.3, "top_k": 2048, "top_p": 0.9}, {"temperature": 0}, {"top_k": 1}, {"min_p": 0.1}]
    requests = [ask(masks=True, stream=stream, top_logprobs=2, **each) for each in settings for stream in (False, True)]
    requests += long_requests(50)
    for request, reply in zip(requests, await (await under_way(pool, requests)), strict=True):
        fleet.assert_replays(request, reply)


async def test_the_limits_are_the_servers_own(pool):
    limits = pool.limits
    reply = await draw(pool, ask([5] * limits.prompt_length, max_new_tokens=7))
    assert limits.prompt_length + len(reply.tokens) == limits.context_length
    with pytest.raises(Rejected, match="exceeds"):
        await draw(pool, ask([5] * (limits.prompt_length + 1), max_new_tokens=1))


async def test_weights_changed_in_mid_reply_replay_token_by_token(fleet, pool):
    requests = long_requests(200) + long_requests(200, stop=("a string that never comes",))
    turns = await under_way(pool, requests)
    await fleet.push(pool)
    await draw(pool, ask(max_new_tokens=5))
    await fleet.push(pool)
    for request, reply in zip(requests, await turns, strict=True):
        assert len(set(reply.versions)) == 3
        fleet.assert_replays(request, reply)


async def test_a_trainers_own_transfer_is_bracketed(fleet, server, pool):
    requests, version = long_requests(200), pool.version + 1
    turns = await under_way(pool, requests)
    await pool.pause()
    engine = fleet.engine(server)
    with pytest.raises(NotReady):
        await engine.check()
    await engine.close()
    await call(server, "/update_weights_from_disk", {"model_path": fleet.paths[version % 2], "flush_cache": False})
    assert (await pool.resume(version)).done == ["a"]
    for request, reply in zip(requests, await turns, strict=True):
        assert set(reply.versions) == {version - 1, version}
        fleet.assert_replays(request, reply)


@pytest.mark.parametrize("retracted", [False, True])
async def test_aborts_are_never_seen(fleet, server, pool, retracted):
    requests = long_requests(150)
    turns = await under_way(pool, requests)
    if retracted:
        await pool.pause()
    await call(server, "/abort_request", {"abort_all": True})
    await pool.resume(pool.version)
    for request, reply in zip(requests, await turns, strict=True):
        assert (len(reply.tokens), reply.finish) == (150, "length")
        fleet.assert_replays(request, reply)


def under_grammar(tag, **fields):
    return ask(grammar=json.dumps({"type": "structural_tag", "format": tag}), masks=True, stream=True, **fields)


async def test_a_grammar_is_kept_through_an_abort(fleet, server, pool):
    text = "".join(f"{number} green bottles. " for number in range(30))
    request = under_grammar({"type": "const_string", "value": text}, max_new_tokens=1000)
    turns = await under_way(pool, [request])
    await call(server, "/abort_request", {"abort_all": True})
    (reply,) = await turns
    assert fleet.tokenizer.decode(reply.tokens.tolist()) == text
    fleet.assert_replays(request, reply)


async def test_a_push_gets_past_a_grammar_that_is_compiling(fleet, server, pool):
    slow = {f"field {number}": {"type": "string", "maxLength": 40 + number} for number in range(6)}
    request = under_grammar({"type": "json_schema", "json_schema": {"type": "object", "properties": slow}})
    turn = asyncio.create_task(draw(pool, request))
    async with asyncio.timeout(30):
        while (await call(server, "/flush_cache", {})).status_code == 200:
            pass
    await fleet.push(pool)
    fleet.assert_replays(request, await turn)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cancelled_reply_stops_at_the_server(server, pool, stream):
    turns = await under_way(pool, [ask(max_new_tokens=4000, stream=stream, logit_bias={2: -100})])
    assert (await call(server, "/flush_cache", {})).status_code == 400
    turns.cancel()
    await asyncio.gather(turns, return_exceptions=True)
    assert (await call(server, "/flush_cache?timeout=2", {})).status_code == 200


async def test_a_turn_after_six_idle_seconds_succeeds(fleet):
    engine = fleet.engine(fleet.servers[0])
    for idle in (0, 6):
        await asyncio.sleep(idle)
        assert await collect(engine.generate(ask(max_new_tokens=2)))
    await engine.close()


async def test_a_pause_in_which_someone_asked_for_health_ends_well(fleet):
    pool = await fleet.pool(server := fleet.servers[0])
    await pool.pause()
    assert (await call(server, "/health")).status_code == 503
    assert states(pool) == ["paused"]
    await pool.resume(pool.version)
    assert (await call(server, "/ready")).status_code == 200
    await pool.close()


@pytest.mark.parametrize("options", [{"vocab_size": VOCAB_SIZE + 1}, {"experts": (2, 2)}])
async def test_a_server_that_lacks_what_the_model_needs_is_refused(fleet, options):
    engine = fleet.engine(fleet.servers[0], **options)
    with pytest.raises(Misfit):
        await engine.check()
    await engine.close()


async def test_killing_a_server_fails_no_turn_and_it_returns_behind(fleet, tmp_path):
    pool = await fleet.pool(*fleet.servers)
    await fleet.push(pool)
    assert not (await pool.load(str(tmp_path / "missing"), pool.version + 1)).done
    requests = long_requests(200) * 3
    turns = await under_way(pool, requests)
    fleet.servers[1].kill()
    for request, reply in zip(requests, await turns, strict=True):
        assert len(reply.tokens) == 200
        fleet.assert_replays(request, reply)

    pool.catches_up = False
    await asyncio.to_thread(fleet.servers[1].start)
    await until(lambda: states(pool) == ["healthy", "behind"])
    turns = await under_way(pool, requests[:4])
    assert pool.describe()[1].load == 0
    await turns
    pool.catches_up = True
    await until(lambda: states(pool) == ["healthy", "healthy"], timeout=60)

    broken = shutil.copytree(fleet.paths[0], tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 100_000)
    assert not (await pool.load(str(broken), pool.version + 1)).done
    assert states(pool) == ["down", "healthy"]
    fleet.assert_replays(requests[1], await draw(pool, requests[1]))
    await pool.close()


async def test_a_server_whose_logprobs_leave_out_the_temperature_is_refused(fleet):
    with SGLangServer("--model-path", fleet.paths[0], env={"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}) as server:
        engine = fleet.engine(server)
        with pytest.raises(Misfit, match="temperature"):
            await engine.check()
        await engine.close()
