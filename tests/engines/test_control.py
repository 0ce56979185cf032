import asyncio
import json
import socket
import struct

import httpx
import pytest
from tokenizers import Tokenizer, models

from engines.errors import Damaged, Faulty, Unreachable
from engines.protocol import Status
from engines.sglang import SGLangEngine, wire
from engines.sglang.control import Control
from engines.sglang.reader import Reader
from tests.engines.rig import ask

URL = "http://127.0.0.1:30000"


@pytest.fixture
async def engine(respx_mock):
    respx_mock.get("/ready", name="ready").respond(200)
    respx_mock.get("/health").respond(200)
    respx_mock.get("/model_info").respond(json={"weight_version": "7"})
    respx_mock.get("/server_info").respond(json={"max_req_input_len": 90, "startup_time": {"load_weight": 1.5}})
    respx_mock.post("/flush_cache", name="flush").respond(text="Cache flushed.")
    respx_mock.post("/update_weights_from_disk", name="load").respond(json={"success": True})
    respx_mock.post().respond(json={})
    engine = SGLangEngine(URL + "/", tokenizer=Tokenizer(models.BPE()), vocab_size=10, key="secret")
    yield engine
    await engine.close()


pytestmark = pytest.mark.respx(base_url=URL, assert_all_called=False)


def posts(respx_mock):
    requests = [call.request for call in respx_mock.calls if call.request.method == "POST"]
    return [(request.url.path, json.loads(request.content)) for request in requests]


async def test_status_never_asks_for_health_which_hangs_in_a_pause(engine, respx_mock):
    respx_mock["ready"].respond(503)
    assert await engine.status() == Status(version=7, paused=True)
    assert [call.request.url.path for call in respx_mock.calls] == ["/ready", "/model_info"]
    assert respx_mock.calls.last.request.headers["authorization"] == "Bearer secret"


async def test_a_timeout_is_unreachable(engine, respx_mock):
    respx_mock["ready"].side_effect = httpx.ReadTimeout("")
    with pytest.raises(Unreachable, match="ReadTimeout"):
        await engine.status()


async def test_a_pause_retracts_and_waits_for_the_scheduler(engine, respx_mock):
    await engine.pause()
    assert posts(respx_mock) == [("/pause_generation", {"mode": "retract"}), ("/flush_cache", {})]


async def test_a_pause_lets_a_compiling_grammar_through_first(engine, respx_mock):
    respx_mock["flush"].side_effect = [httpx.Response(400), httpx.Response(200)]
    await engine.pause()
    pause = ["/pause_generation", "/flush_cache"]
    assert [path for path, _ in posts(respx_mock)] == [*pause, "/continue_generation", *pause]


async def test_a_server_that_was_already_paused_is_never_let_run_by_a_pause(engine, respx_mock):
    respx_mock["ready"].respond(503)
    respx_mock["flush"].respond(400, text="Flush cache failed.")
    with pytest.raises(Faulty, match="Flush cache failed"):
        await engine.pause()
    assert "/continue_generation" not in dict(posts(respx_mock))


async def test_a_label_follows_a_flush_and_aborts_nothing(engine, respx_mock):
    await engine.label(8)
    relabel = ("/update_weight_version", {"new_version": "8", "abort_all_requests": False})
    assert posts(respx_mock) == [("/flush_cache", {}), relabel]


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ("Failed to get weights iterator: no such path.", Faulty),
        ("Failed.\nRolling back to original weights.", Damaged),
    ],
)
async def test_a_failed_load_tells_whether_the_weights_were_touched(engine, respx_mock, message, error):
    respx_mock["load"].respond(400, json={"success": False, "message": message})
    with pytest.raises(Faulty, match=message) as caught:
        await engine.load("/checkpoint", 8)
    assert type(caught.value) is error


async def test_a_resume_mends_the_readiness_that_a_failed_health_call_took(engine, respx_mock):
    respx_mock["ready"].respond(503)
    await engine.resume()
    assert [call.request.url.path for call in respx_mock.calls] == ["/continue_generation", "/ready", "/health"]


def test_an_abort_while_the_grammar_compiles_is_not_the_requests_fault():
    reader = Reader("e", wire.Model(10), ask(grammar="{}"), cumulative=False, version=0)
    assert reader.read_error(400, b'{"error": {"message": "Aborted by AbortReq."}}').finish == "abort"


@pytest.mark.parametrize("steps", range(6))
async def test_an_engine_that_resets_a_new_connection_is_unreachable(steps):
    async def reset(listener):
        with (await asyncio.get_running_loop().sock_accept(listener))[0] as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for _ in range(steps):
                await asyncio.sleep(0)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        control = Control(f"http://127.0.0.1:{listener.getsockname()[1]}", {})
        with pytest.raises(Unreachable):
            await asyncio.gather(reset(listener), control.ready())
    await control.close()
