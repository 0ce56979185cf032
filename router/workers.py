"""Several processes on one port. The supervisor replaces a worker that dies, and no worker outlives it.

It imports and loads next to nothing, and so has no threads, which makes forking it safe.
"""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from sessions.errors import Unusable

logger = logging.getLogger(__name__)

Work = Callable[[Callable[[], None], bool], None]
"""Serves until it is signalled. It is given what to call once it is ready, and whether it is the first worker."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_BEFORE_RESTART = 1


def supervise(count: int, listener: socket.socket, work: Work, ready: Callable[[], None]) -> int:
    """Returns the exit status, once every worker has ended."""
    with tempfile.TemporaryDirectory(prefix="rollout-router-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        supervisor = _Supervisor(listener, work)
        for number in _SIGNALS:
            signal.signal(number, supervisor.stop)
        # The first goes alone, so that a wrong flag is reported once and the store is built once.
        if supervisor.start(1, first=True) and supervisor.start(count - 1):
            ready()
        return supervisor.watch()


class _Supervisor:
    def __init__(self, listener: socket.socket, work: Work) -> None:
        self._listener = listener
        self._work = work
        self._workers: dict[int, BaseProcess] = {}
        self._stopping = False
        self._status = 0
        self._lifeline = os.pipe()
        self._reports, self._report = multiprocessing.Pipe(duplex=False)

    def start(self, count: int, *, first: bool = False) -> bool:
        """Start so many workers and wait until they are ready. If one ends instead, all are stopped."""
        for _ in range(count):
            self._fork(first)
        for _ in range(count):
            if wait([self._reports, *self._workers]) != [self._reports]:
                if not self._stopping:
                    self._status = 1
                    self.stop()
                return False
            self._reports.recv_bytes()
        return True

    def watch(self) -> int:
        while self._workers:
            for event in wait([self._reports, *self._workers]):
                if isinstance(event, int):
                    self._replace(self._workers.pop(event))
                else:
                    self._reports.recv_bytes()
        return self._status

    def stop(self, number: int = signal.SIGTERM, _: object = None) -> None:
        """A terminal sends its SIGINT to the workers too, and a second one would cut their drain short."""
        number, self._stopping = number if self._stopping else signal.SIGTERM, True
        # Else connections would wait in its backlog, where a load balancer cannot see that nobody will answer.
        self._listener.close()
        for worker in self._workers.values():
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    def _replace(self, worker: BaseProcess) -> None:
        from prometheus_client.multiprocess import mark_process_dead

        worker.join()
        mark_process_dead(worker.pid)
        if not self._stopping:
            logger.warning("Worker %s ended with status %s. Starting another.", worker.pid, worker.exitcode)
            time.sleep(_SECONDS_BEFORE_RESTART)
            self._fork(first=False)

    def _fork(self, first: bool) -> None:
        # A signal must find the worker on the list, and must not find the supervisor's handler in the worker.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        if not self._stopping:
            worker = multiprocessing.get_context("fork").Process(target=self._be_worker, args=(first,))
            worker.start()
            self._workers[worker.sentinel] = worker
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _be_worker(self, first: bool) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        os.close(self._lifeline[1])
        threading.Thread(target=self._stop_when_orphaned, daemon=True).start()
        try:
            self._work(lambda: self._report.send_bytes(b""), first)
        except Unusable as error:
            sys.exit(f"rollout-router: {error}")

    def _stop_when_orphaned(self) -> None:
        os.read(self._lifeline[0], 1)
        os.kill(os.getpid(), signal.SIGTERM)
