"""Every way in which an engine, or the pool, can fail. Messages name the engine and never hold its key."""

from engines.protocol import Limits


class EngineError(Exception):
    pass


class Rejected(EngineError):
    """The request is at fault (a broken grammar, say), so no other engine would take it."""


class Unreachable(EngineError):
    """The engine did not answer, or died while answering."""


class Overloaded(EngineError):
    """There is no room for the request now, or no usable engine. It may be sent again later."""


class Faulty(EngineError):
    """The engine answered with an error of its own, or with data that must not be stored."""


class Misfit(EngineError):
    """The engine cannot give exact samples for this model, so it may not join."""


class NotReady(Unreachable):
    """The engine is paused or still starting, so its check could not be finished. Its limits are known."""

    def __init__(self, message: str, limits: Limits) -> None:
        super().__init__(message)
        self.limits = limits


class Spoiled(Faulty):
    """Tokens that were already yielded proved wrong, so their reply cannot be continued."""


class Damaged(Faulty):
    """A load failed part of the way through, so the engine may hold a mixture of weights."""


class Outdated(EngineError):
    """The version asked for is lower than the current one."""
