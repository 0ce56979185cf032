"""Whether what the trainer got is what the agents were told and what the engines sampled. It uses no router code."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import orjson
from safetensors.numpy import load
from tokenizers import Tokenizer

from benchmarks.witness import fingerprints


@dataclass
class Transcript:
    """A session as its agent saw it."""

    exchanges: list[tuple[str, str]] = field(default_factory=list)
    """Each question that was answered, with its answer."""
    gave_up: bool = False
    """Its last call failed, and it reported a low reward as a careless harness would."""
    reward: float | None = None


@dataclass
class _Sample:
    group: str
    reward: float | None
    text: str
    replies: list[str]
    fingerprints: list[int]


class Audit:
    def __init__(self, model: Path) -> None:
        self.faults: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._trained: Counter[int] = Counter()
        self._groups: Counter[str] = Counter()
        self._trained_groups: set[str] = set()

    def check_batch(self, groups: Sequence[str], samples: bytes, transcripts: Mapping[str, Transcript]) -> set[str]:
        """Takes the groups that it took or dropped. Gives the sessions that it trains on."""
        self._groups.update(groups)
        sessions = self._read(samples)
        for id, found in sessions.items():
            transcript = transcripts[id]
            self._check_kept(found, transcript)
            self.faults["outages trained on"] += transcript.gave_up
            self.faults["samples with a wrong reward"] += sum(each.reward != transcript.reward for each in found)
            replies = Counter(reply for sample in found for reply in sample.replies)
            self.faults["replies trained on but not received, or twice"] += (
                replies - Counter(answer for _, answer in transcript.exchanges)
            ).total()
            self._trained.update(fingerprint for sample in found for fingerprint in sample.fingerprints)
            self._trained_groups.add(found[0].group)
        self.counts["sessions trained"] += len(sessions)
        return set(sessions)

    def check_untrained(self, id: str, samples: bytes, transcript: Transcript) -> None:
        """It must have failed, or its group been dropped, and it still has every turn that was answered."""
        found = self._read(samples).get(id, [])
        self._check_kept(found, transcript)
        self.faults["finished rollouts left out of their batch"] += any(
            sample.reward is not None and sample.group in self._trained_groups for sample in found
        )
        self.counts["sessions failed or dropped"] += 1

    def conclude(self, created: Sequence[str], sampled: Counter[int]) -> None:
        """Takes the groups that were created, and the engines' logs."""
        self.faults["groups lost"] = len(set(created) - set(self._groups))
        self.faults["groups that nobody created, or in two batches"] = (self._groups - Counter(created)).total()
        excess = self._trained - sampled
        self.faults["tokens never sampled in that context and version"] = sum(each not in sampled for each in excess)
        self.faults["tokens trained twice"] = sum(each in sampled for each in excess)
        self.counts["tokens trained"] = self._trained.total()

    def _check_kept(self, samples: Sequence[_Sample], transcript: Transcript) -> None:
        replies = {reply for sample in samples for reply in sample.replies}
        self.faults["answered turns lost"] += sum(answer not in replies for _, answer in transcript.exchanges)
        chat = "".join(
            f"\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>"
            for question, answer in transcript.exchanges
        )
        if chat:
            self.faults["conversations with a wrong context"] += not any(chat in sample.text for sample in samples)
        self.counts["turns checked"] += len(transcript.exchanges)

    def _read(self, body: bytes) -> dict[str, list[_Sample]]:
        arrays, sessions = load(body), {}
        for index, info in enumerate(orjson.loads(arrays["info"].tobytes())):
            part = slice(*arrays["offsets"][index : index + 2])
            tokens, loss, versions = (arrays[name][part] for name in ("tokens", "loss_mask", "versions"))
            text = self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False)
            sample = _Sample(info["group_id"], info["reward"], text, [], [])
            for start, end in np.flatnonzero(np.diff(loss, prepend=0, append=0)).reshape(-1, 2):
                sample.replies.append(self._tokenizer.decode(tokens[start:end].tolist()))
                sample.fingerprints += fingerprints(tokens[:start], tokens[start:end], versions[start:end])
            sessions.setdefault(info["session_id"], []).append(sample)
        return sessions
