"""One rollout, from its harness's side. When its block is left it has a reward or has failed."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, Self, SupportsFloat, TypeVar

from router.client.answers import Ending, Member, Sampling
from router.client.batch import Batch
from router.client.errors import Conflict, Invalid, NotFound, RouterError
from router.client.link import Link, checked, describe
from sessions.messages import JsonObject
from sessions.session import Outcome

logger = logging.getLogger(__name__)

S = TypeVar("S")

_REPORT_SECONDS_ON_INTERRUPT = 5


@dataclass(frozen=True, slots=True)
class Group(Generic[S]):
    id: str
    sessions: list[S]


class AsyncSession:
    def __init__(self, link: Link, member: Member, sampling: Sampling, limits: JsonObject) -> None:
        self.id = member.session_id
        self.base_url = member.base_url
        """For an OpenAI client, with any API key."""
        self.sampling = sampling
        """How a call is sampled that says nothing."""
        self.limits = limits
        """`max_tokens` and `stop` from the trainer's sampling dictionary. `chat` sends them; other clients should."""
        self.ending: Ending | None = None
        self._link = link
        self._path = f"/sessions/{self.id}"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.ending is not None:
            return
        if error is None:
            logger.warning("A session was left without a reward, so its rollout has failed. Call finish(reward).")
        interrupted = not isinstance(error, Exception | None)
        cause = "it was left without a reward" if error is None else describe(error)
        report = asyncio.create_task(self._report(cause, _REPORT_SECONDS_ON_INTERRUPT if interrupted else None))
        await asyncio.shield(report)

    async def chat(self, /, messages: Sequence[Mapping[str, object]], **body: object) -> dict[str, Any]:
        """One Chat Completions call, not streamed, as JSON. If it has to be sent again, it is still one turn."""
        body = self.limits | body | {"messages": messages, "stream": False}
        answer = await self._link.call("POST", f"{self._path}/v1/chat/completions", body, seconds=None)
        return answer.read(dict[str, Any])

    async def finish(
        self,
        reward: SupportsFloat,
        *,
        components: Mapping[str, SupportsFloat] | None = None,
        metadata: JsonObject | None = None,
        all_calls_answered: bool = False,
    ) -> Ending:
        parts = None if components is None else {name: _number(value) for name, value in components.items()}
        return await self._end(
            reward=_number(reward), components=parts, metadata=metadata, all_calls_answered=all_calls_answered
        )

    async def fail(self, error: str) -> Ending:
        return await self._end(error=error)

    async def samples(self) -> Batch:
        return Batch.decode((await self._link.call("GET", f"{self._path}/samples")).body)

    async def inspect(self) -> dict[str, Any]:
        """Its state, settings and turns, as JSON."""
        return (await self._link.call("GET", self._path)).read(dict[str, Any])

    async def delete(self) -> None:
        await self._link.call("DELETE", self._path)
        self.ending = self.ending or Ending(self.id, "failed", None, "it was deleted")

    async def _end(self, **outcome: object) -> Ending:
        self.ending = await end_session(self._link, self.id, **outcome)
        return self.ending

    async def _report(self, cause: str, seconds: float | None) -> None:
        """Never raises, so that the rollout's own exception is the one that is seen."""
        try:
            async with asyncio.timeout(seconds):
                await self.fail(cause)
        except (Conflict, NotFound):
            logger.debug("A session had ended before its failure was reported.")
        except (RouterError, TimeoutError) as error:
            logger.warning("A failed rollout stays open until the router's idle timeout. %s", describe(error))


async def end_session(link: Link, session_id: str, **outcome: object) -> Ending:
    return (await link.call("POST", f"/sessions/{session_id}/finish", checked(Outcome, **outcome))).read(Ending)


def _number(value: SupportsFloat) -> float:
    """`float` alone would take text too."""
    if not hasattr(value, "__float__"):
        raise Invalid(f"A reward must be a number, not {type(value).__name__}.", param="reward")
    return float(value)
