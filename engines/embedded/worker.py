"""The one thread that touches the model. It carries out orders between steps, in the order in which they were given."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from engines.embedded.checkpoint import first_line
from engines.embedded.scheduler import Scheduler
from engines.errors import Faulty, Unreachable

logger = logging.getLogger(__name__)

CLOSED = "embedded: the engine is closed"


class Worker:
    def __init__(self, scheduler: Scheduler) -> None:
        self.closed = False
        self._scheduler = scheduler
        self._orders: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="embedded-engine", daemon=True)
        self._thread.start()

    def ensure_open(self) -> None:
        if self.closed:
            raise Unreachable(CLOSED)

    def post(self, order: Callable[[], None]) -> Future[None]:
        self.ensure_open()
        done: Future[None] = Future()
        # An order that was given is carried out, even if its caller stops waiting.
        done.set_running_or_notify_cancel()
        self._orders.put((order, done))
        return done

    async def call(self, order: Callable[[], None]) -> None:
        await asyncio.wrap_future(self.post(order))

    async def close(self) -> None:
        self.closed = True
        self._orders.put(None)
        await asyncio.to_thread(self._thread.join)

    def _run(self) -> None:
        while True:
            if self._scheduler.busy and self._orders.empty():
                self._step()
            elif item := self._orders.get():
                _carry_out(*item)
            else:
                self._scheduler.fail_all(Unreachable(CLOSED))
                return

    def _step(self) -> None:
        try:
            self._scheduler.step()
        except Exception as error:
            logger.exception("A step of the embedded engine failed")
            self._scheduler.fail_all(Faulty(f"embedded: {first_line(error)}"))


def _carry_out(order: Callable[[], None], done: Future[None]) -> None:
    try:
        order()
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)
