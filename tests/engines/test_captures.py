"""Exchanges recorded from SGLang 0.5.23: the engine reads them rightly, and the fake answers as they do."""

import json
import re
from pathlib import Path

import httpx
import msgspec
import numpy as np
import orjson
import pytest

from engines.errors import Faulty, Overloaded, Rejected
from engines.pieces import join
from engines.protocol import Limits
from engines.sglang import wire
from engines.sglang.admission import ServerInfo, check_settings
from engines.sglang.reader import Reader
from tests.engines.rig import ask
from tests.fake_sglang import Reply

MODEL = wire.Model(49152, experts=(30, 2))


class Capture:
    def __init__(self, name, index=0):
        text = (Path(__file__).parents[1] / "captures" / f"{name}.json").read_text()
        # Some were recorded under labels that are not numbers.
        capture = json.loads(re.sub(r'"(v0|after-retract)"', '"0"', text).replace('"s2"', '"2"'))
        self.incremental = "--incremental-streaming-output" in capture["server_options"]
        self.request, self.response = (capture["exchanges"][index][side] for side in ("request", "response"))
        self.body = self.request.get("json", {})
        self.events = self.response["events"][:-1] if "events" in self.response else [self.response.get("json")]

    def read(self, **fields):
        stream = self.body.get("stream", False)
        defaults = {"masks": self.body.get("return_sampling_mask", False), "stream": stream, "max_new_tokens": 400}
        request = ask(self.body["input_ids"], **defaults | fields)
        reader = Reader("e", MODEL, request, cumulative=stream and not self.incremental, version=0)
        if self.response["status"] != 200:
            return reader.read_error(self.response["status"], orjson.dumps(self.events[0]))
        pieces = []
        while not (pieces and pieces[-1].finish):
            pieces.append(reader.read(orjson.dumps(self.events[len(pieces)])))
        return join(pieces)

    def column(self, name):
        """A list as it stands in the capture, over the whole reply."""
        lists = [(event | event["meta_info"]).get(name, []) for event in self.events]
        if not (self.incremental and self.body.get("stream")):
            return max(lists, key=len)
        repeats = "prompt_tokens" not in self.events[-1]["meta_info"]
        return [item for items in lists[: len(lists) - repeats] for item in items]


@pytest.mark.parametrize(
    ("name", "finish", "versions"),
    [
        ("finish_eos", "stop", [0] * 9),
        ("finish_stop_string", "stop", [0] * 4),
        ("mask_both_t0", "length", [0] * 4),
        ("mask_both_t07", "length", [0] * 4),
        ("stream_cumulative", "length", [0] * 4),
        ("stream_incremental_eos", "stop", [0] * 9),
        ("update_weights_from_disk_retract", "length", [9] + [10] * 9),
        ("abort_nonstream", "abort", [0] * 6),
        ("abort_stream", "abort", [0] * 4),
        ("abort_stream_incremental", "abort", [0] * 4),
        ("abort_queued", "abort", []),
        ("abort_after_retract_nonstream_long", "abort", []),
        ("abort_after_retract_stream", "abort", [7] * 4),
        ("abort_after_retract_stream_incremental", "abort", [0] * 4),
        ("update_weight_version_aborts_by_default", "abort", [2, 2]),
        ("weight_version_stream", "abort", [0] * 4),
    ],
)
def test_a_real_reply_keeps_the_tokens_with_complete_data_and_a_certain_version(name, finish, versions):
    capture, count = Capture(name), len(versions)
    reply = capture.read()
    masks = capture.column("output_token_sampling_mask")[:count]
    assert (reply.finish, reply.versions.tolist()) == (finish, versions)
    assert reply.tokens.tolist() == capture.column("output_ids")[:count]
    assert reply.logprobs.tolist() == capture.column("output_token_sampling_logprobs")[:count]
    assert reply.mask_sizes.tolist() == [len(mask) for mask in masks]
    assert reply.mask_ids.tolist() == [token for mask in masks for token in mask]


@pytest.mark.parametrize("name", ["generate_logprob", "abort_after_retract_nonstream_long"])
def test_without_masks_the_logprobs_are_those_over_the_vocabulary(name):
    capture = Capture(name)
    assert capture.read(masks=False).logprobs.tolist() == [
        entry[0] for entry in capture.column("output_token_logprobs")
    ]


@pytest.mark.parametrize(
    ("name", "index", "error", "words"),
    [
        ("error_queue_full", 0, Overloaded, "queue is full"),
        ("error_queue_full", 1, Overloaded, "queue is full"),
        ("error_total_over_context", 0, Rejected, "maximum context length"),
        ("error_total_over_context_stream", 0, Rejected, "maximum context length"),
        ("mask_refused_stream", 0, Rejected, "requires top_k"),
        ("error_mask_with_n2", 0, Faulty, "status 500"),
        ("error_api_key", 0, Faulty, "Unauthorized"),
    ],
)
def test_every_shape_of_error_is_told_apart(name, index, error, words):
    with pytest.raises(error, match=words):
        Capture(name, index).read()


def test_experts_that_are_silently_absent_are_a_fault():
    with pytest.raises(Faulty, match="routed experts are missing"):
        Capture("routed_experts_not_enabled").read(experts_from=0)


def test_an_ordinary_server_fits_and_its_limits_are_read():
    info = msgspec.json.decode(orjson.dumps(Capture("get_server_info").events[0]), type=ServerInfo)
    check_settings("e", info, wire.Model(49152))
    assert info.limits == Limits(context_length=4094, prompt_length=4089, mask_size=4096)
    assert set(ServerInfo.__struct_fields__) <= set(Capture("get_server_info").events[0])


def outline(event):
    """An event without what differs from run to run: its keys, the nesting of its lists, its IDs and its finish."""
    if "meta_info" not in event:
        return {key: sorted(value) if isinstance(value, dict) else type(value) for key, value in event.items()}
    meta = {key: value for key, value in event["meta_info"].items() if key != "response_sent_to_client_ts"}
    shapes = {key: (len(value), np.ndim(value[:1])) for key, value in meta.items() if isinstance(value, list)}
    counts = {
        key: value for key, value in meta.items() if key.endswith(("_length", "prompt_tokens", "completion_tokens"))
    }
    return sorted(event), sorted(meta), shapes, counts, event["output_ids"], meta["finish_reason"]


async def answer(fake, capture):
    async with httpx.AsyncClient(trust_env=False) as client:
        response = await client.request(
            capture.request["method"], fake.url + capture.request["path"], json=capture.body
        )
    assert response.status_code == capture.response["status"]
    if not capture.body.get("stream"):
        return [response.json()]
    *events, done = re.findall(r"data: (.*)\n\n", response.text)
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


@pytest.mark.parametrize(
    "name",
    [
        *("generate_logprob", "mask_both_t0", "mask_both_t07", "mask_support_mode", "routed_experts_not_enabled"),
        *("finish_eos", "finish_eos_at_limit", "finish_length", "finish_stop_string", "finish_stop_token_ids"),
        *("stream_cumulative", "stream_incremental_eos", "abort_nonstream", "abort_queued"),
        *("abort_after_retract_nonstream_long", "abort_after_retract_stream", "abort_after_retract_stream_incremental"),
    ],
)
async def test_the_fake_replies_as_the_real_server_did(rig, name):
    capture = Capture(name)
    fake = await rig.fake(incremental=capture.incremental)
    tokens, finish = capture.column("output_ids"), capture.events[-1]["meta_info"]["finish_reason"]
    abort_after = len(tokens) if finish["type"] == "abort" else None
    fake.replies.append(
        Reply([*tokens, 7, 7], abort_after=abort_after, abort_queued="queue" in finish.get("message", ""))
    )
    events = await answer(fake, capture)
    assert list(map(outline, events)) == list(map(outline, capture.events))
    assert events[-1]["text"] == capture.events[-1]["text"]


@pytest.mark.parametrize("name", ["error_total_over_context", "error_queue_full", "update_weights_from_disk_bad_path"])
async def test_the_fake_fails_as_the_real_server_did(rig, name):
    capture, fake = Capture(name), await rig.fake()
    fake.replies.append(Reply(status=503))
    assert outline((await answer(fake, capture))[0]) == outline(capture.events[0])


@pytest.mark.parametrize("name", ["get_model_info", "get_server_info"])
async def test_the_fake_tells_nothing_of_itself_that_the_real_server_does_not(rig, name):
    capture = Capture(name)
    (info,) = await answer(await rig.fake(), capture)
    assert {key: type(capture.events[0][key]) for key in info} == {key: type(value) for key, value in info.items()}
