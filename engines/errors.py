"""Every way in which an engine, or the pool, can fail. Messages name the engine and never hold its key."""


class EngineError(Exception):
    pass


class Rejected(EngineError):
    """The request is at fault (a broken grammar, an unknown adapter), so no other engine would take it."""


class Unreachable(EngineError):
    """The engine did not answer, or died while answering."""


class Overloaded(EngineError):
    """There is no room for the request now, or no usable engine. It may be sent again later."""


class Faulty(EngineError):
    """The engine answered with an error of its own, or with data that must not be stored."""


class Misfit(EngineError):
    """The engine cannot give exact samples for this model, so it may not join."""
