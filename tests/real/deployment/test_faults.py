"""A short run of the fault benchmark, and proof that its audit can find what it looks for."""

from collections import Counter

import numpy as np
import orjson
import pytest
from safetensors.numpy import save
from tokenizers import Tokenizer

from benchmarks import faults
from benchmarks.audit import Audit, Transcript
from benchmarks.witness import fingerprints


@pytest.mark.parametrize("database", ["postgresql", "sqlite"])
async def test_no_fault_loses_a_turn_or_trains_on_a_wrong_one(model_dir, database):
    happened, found, log = await faults.run(model_dir, database, turns=2000, session_turns=10, calm=2)
    assert +found == {}
    assert "Traceback" not in log
    assert happened["turns checked"] == happened["turns answered"] >= 2000
    assert all(happened[name] for name in ("tokens trained", "calls that failed", "calls dropped by their client"))


def info(session, reward):
    return np.frombuffer(orjson.dumps([{"session_id": session, "group_id": "g", "reward": reward}]), np.uint8)


@pytest.mark.parametrize(
    ("harm", "finding"),
    [
        ({}, None),
        ({"first_token": 9}, "tokens never sampled in that context and version"),
        ({"version": 4}, "tokens never sampled in that context and version"),
        ({"batches": 2}, "tokens trained twice"),
        ({"batches": 2}, "groups that nobody created, or in two batches"),
        ({"batches": 0}, "groups lost"),
        ({"transcript": Transcript([("Hi", "Hello"), ("On", "More")])}, "answered turns lost"),
        ({"transcript": Transcript([("Ho", "Hello")])}, "conversations with a wrong context"),
        ({"transcript": Transcript([])}, "replies trained on but not received, or twice"),
        ({"transcript": Transcript([("Hi", "Hello")], gave_up=True)}, "outages trained on"),
        ({"transcript": Transcript([("Hi", "Hello")], reward=0)}, "samples with a wrong reward"),
        ({"untrained_reward": 0}, "finished rollouts left out of their batch"),
    ],
)
def test_the_audit_finds_each_kind_of_harm(model_dir, harm, finding):
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    prompt = tokenizer.encode("A\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n").ids
    reply = tokenizer.encode("Hello<|im_end|>").ids
    arrays = {
        "tokens": np.array([harm.get("first_token", prompt[0]), *prompt[1:], *reply], np.int32),
        "loss_mask": np.array([0] * len(prompt) + [1] * len(reply), np.uint8),
        "versions": np.full(len(prompt + reply), harm.get("version", 3), np.int32),
        "offsets": np.array([0, len(prompt + reply)]),
        "info": info("s", 1),
    }
    audit = Audit(model_dir)
    for _ in range(harm.get("batches", 1)):
        audit.check_batch(["g"], save(arrays), {"s": harm.get("transcript", Transcript([("Hi", "Hello")], reward=1))})
    untrained = save(arrays | {"info": info("t", harm.get("untrained_reward"))})
    audit.check_untrained("t", untrained, Transcript([("Hi", "Hello")]))
    audit.conclude(["g"], Counter(fingerprints(prompt, reply, [3] * len(reply))))
    assert finding in +audit.faults if finding else not audit.faults.total()
