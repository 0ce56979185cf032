"""Every error that the client and the collector raise.

RouterError
├── Unreachable      no answer, or only "try later", for as long as the client's patience
├── Refused          the router said no, and changed nothing
│   ├── Invalid      400, also when it is found before anything is sent
│   ├── NotFound     404
│   └── Conflict     409
├── Shortfall        a batch had too few usable groups
└── PartialUpdate    some engines did not pause, or did not take the weights
"""

from router.client.answers import Update, Waiting


class RouterError(Exception):
    pass


class Unreachable(RouterError):
    pass


class Refused(RouterError):
    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


class Invalid(Refused, ValueError):
    pass


class NotFound(Refused):
    pass


class Conflict(Refused):
    pass


class Shortfall(RouterError):
    """Nothing was consumed, so the same batch can be asked for again."""

    def __init__(self, waiting: Waiting) -> None:
        super().__init__(waiting)
        self.waiting = waiting

    def __str__(self) -> str:
        return f"The batch is not ready: {self.waiting}."


class PartialUpdate(RouterError):
    """The engines in `update.engines` did as told. The others get no traffic until they have the current version."""

    def __init__(self, update: Update) -> None:
        super().__init__(update)
        self.update = update

    def __str__(self) -> str:
        failed, causes = len(self.update.failed), "; ".join(failure.error for failure in self.update.failed)
        return f"{failed} of {failed + len(self.update.engines)} engines failed: {causes}"
