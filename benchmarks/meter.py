"""CPU time and memory of processes, with all their threads and descendants. Needs Linux."""

import asyncio
import re
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

import psutil

_QUIET_SECONDS = 0.03
_QUIET_CPU = 0.0005
_LONGEST_SETTLING = 3


class Meter:
    def __init__(self, *pids: int) -> None:
        self._roots = [psutil.Process(pid) for pid in pids]

    def processes(self) -> list[psutil.Process]:
        return [process for root in self._roots for process in (root, *root.children(recursive=True))]

    def cpu(self) -> float:
        """Seconds, user and system."""
        total = 0.0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess, OSError):
                times = process.cpu_times()
                # The ID that clock_getcpuclockid gives. This clock counts nanoseconds, and /proc only hundredths.
                total += time.clock_gettime(~process.pid << 3 | 2) + times.children_user + times.children_system
        return total

    async def cost(self, work: Awaitable[object]) -> float:
        """The CPU time from now until the processes have gone quiet after the work, so what they put off counts."""
        start = self.cpu()
        await work
        end, deadline = self.cpu(), time.monotonic() + _LONGEST_SETTLING
        while self._roots and time.monotonic() < deadline:
            await asyncio.sleep(_QUIET_SECONDS)
            before, end = end, self.cpu()
            if end - before < _QUIET_CPU:
                break
        return end - start

    def megabytes(self) -> float:
        return self._status("VmRSS")

    def peak_megabytes(self) -> float:
        return self._status("VmHWM")

    def forget_peak(self) -> None:
        for process in self.processes():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def _status(self, field: str) -> float:
        texts = (Path(f"/proc/{process.pid}/status").read_text() for process in self.processes())
        return sum(int(size) for text in texts for size in re.findall(rf"{field}:\s*(\d+)", text)) * 1024 / 1e6
