import asyncio
from collections import Counter

from tests.harness import user


def numbered(count):
    return [{"id": number} for number in range(count)]


class Agent:
    """Makes one call. A prompt's rollouts get its `rewards` in turn, after its gate opens if it has one."""

    def __init__(self):
        self.started = Counter()
        self.gates = {}

    async def __call__(self, prompt, session):
        rewards, place = prompt.get("rewards", [0, 1]), self.started[prompt["id"]]
        self.started[prompt["id"]] += 1
        await session.chat([user("Hello")])
        if gate := self.gates.get(prompt["id"]):
            await gate.wait()
        return rewards[place % len(rewards)]

    def hold(self, *ids):
        gate = asyncio.Event()
        self.gates |= dict.fromkeys(ids, gate)
        return gate


async def settled(collector, **counts):
    """Wait until the collector has seen the queue with these counts on several looks in a row."""
    async with asyncio.timeout(20):
        looks, last = 0, None
        while looks < 4:
            await asyncio.sleep(0.005)
            if (queue := collector.progress.queue) is not last:
                last, looks = queue, looks + 1 if all(getattr(queue, key) == counts[key] for key in counts) else 0
