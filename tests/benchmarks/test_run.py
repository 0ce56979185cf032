"""The benchmark runs, and reports nothing of a system that is wrong. Its figures are not judged here."""

import re
import subprocess
import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

from benchmarks.corpus import Corpus
from benchmarks.dialects import Messages, Responses, Streamed
from benchmarks.rigs import Bench
from benchmarks.shapes import Shape
from benchmarks.systems import Failed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark reads Linux's CPU clocks.")

TINY = Shape(sessions=2, at_once=2, prompt=40, sampled=16, turns=4, added=20)


def test_the_command_prints_a_table():
    command = [sys.executable, "-m", "benchmarks.run", "--quick", "--only", "short", "client-small"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"\| short \| ([\d.]+) \|", done.stdout)[1]) > 0
    assert float(re.search(r"\| padded \| ([\d.]+)", done.stdout)[1]) > 0


async def test_every_kind_of_agent_is_checked_against_its_record(model_dir):
    async with aiohttp.ClientSession() as http, AsyncExitStack() as stack:
        corpus = Corpus(Tokenizer.from_file(str(model_dir / "tokenizer.json")), seed=1)
        bench = Bench(model_dir, corpus, http, stack, command=[sys.executable, "-m", "router", "serve"])
        rig = await bench.rig()
        for shape in (
            replace(TINY, dialect=Responses(), branching="pairs"),
            replace(TINY, dialect=Messages(), branching="fan"),
            replace(TINY, dialect=Streamed(), turns=1, delay=0.001),
        ):
            assert len((await bench.measure(shape, rig)).spans) == shape.sessions * shape.turns

        pull = rig.router.pull
        for array, complaint in {"tokens": "tokens", "logprobs": "logprobs", "mask_ids": "masks"}.items():

            async def spoiled(session, array=array):
                arrays = {name: values.copy() for name, values in safetensors.numpy.load(await pull(session)).items()}
                arrays[array][-1] -= 1
                return safetensors.numpy.save(arrays)

            rig.router.pull = spoiled
            with pytest.raises(Failed, match=f"recorded {complaint}"):
                await bench.measure(replace(TINY, masks=True), rig)
