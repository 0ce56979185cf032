"""The routers' memory and the store's size, while batches are pulled and acknowledged."""

import asyncio
import sys
from pathlib import Path
from statistics import mean

import uvloop

from benchmarks.deployment import deploy
from benchmarks.faults import default_model, parser
from benchmarks.training import Training

_ROWS = 8


async def run(model: Path, database: str, batches: int) -> list[tuple[float, float]]:
    """Gives the megabytes of memory and of disk after each batch."""
    sizes = []
    async with deploy(model, database, reply_length=64) as deployment:
        training = Training(deployment, turns=4, groups=8, question_words=40, backlog=128)

        async def measure() -> None:
            memory = sum(process.memory_info().rss for process in deployment.processes())
            sizes.append((memory / 1e6, await asyncio.to_thread(deployment.stored_bytes) / 1e6))

        await training.run(lambda: len(sizes) >= batches, measure)
    if training.audit.faults.total():
        sys.exit(f"The run had faults: {+training.audit.faults}")
    return sizes[:batches]


def main() -> None:
    arguments = parser("soak", __doc__)
    arguments.add_argument("--batches", type=int, default=200)
    options = arguments.parse_args()
    sizes = uvloop.run(run(default_model(), options.database, options.batches))
    print("| Batches | Memory of both processes, MB | Store, MB |\n|---|---|---|")
    step = max(len(sizes) // _ROWS, 1)
    for start in range(0, len(sizes), step):
        memory, disk = map(mean, zip(*sizes[start : start + step], strict=True))
        print(f"| {start + 1} to {min(start + step, len(sizes))} | {memory:.0f} | {disk:.1f} |")


if __name__ == "__main__":
    main()
