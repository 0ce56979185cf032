"""A task app as an agent. Only a rollout that it ran to the end, with no error, gets its score as a reward.

The bodies of its health route and of its refusals can hold part of its key, so they are never repeated.
"""

import math
import secrets
from collections.abc import Mapping
from numbers import Real

import httpx
import msgspec
from msgspec import Struct

from router.client import AsyncSession, Invalid, Unreachable
from router.client.link import CONNECT_SECONDS, describe, open_http
from router.collector.prompts import Prompt
from sessions.messages import JsonObject

_HEALTH_SECONDS = 60


class _Health(Struct):
    authorized: bool = True


class _Step(Struct):
    info: JsonObject | None = None


class _Trajectory(Struct):
    steps: list[_Step] = []


class _Scores(Struct):
    mean_return: float
    outcome_score: float | None = None
    events_score: float | None = None


class _Rollout(Struct):
    metrics: _Scores
    trajectories: list[_Trajectory] = []
    aborted: bool = False


def environment(prompt: Prompt) -> JsonObject:
    """A prompt is a seed, or an object with a `seed`, whose other fields are the environment's config."""
    config = dict(prompt) if isinstance(prompt, Mapping) else {"seed": prompt}
    config.pop("id", None)
    seed = config.pop("seed", None)
    if not isinstance(seed, Real) or isinstance(seed, bool) or seed % 1:
        # With no seed, an app may give each rollout of a group another task.
        raise Invalid('A task app\'s prompt needs a whole number as its seed, as in {"seed": 7}.', param="seed")
    return {"seed": math.floor(seed), "config": config}


class TaskApp:
    """`policy` is added to each request's `policy.config`."""

    def __init__(self, url: str, *, key: str | None = None, policy: JsonObject | None = None) -> None:
        self.url = url.rstrip("/")
        self._headers = {"x-api-key": key} if key else {}
        self._policy = policy or {}
        self._http: httpx.AsyncClient | None = None

    async def __aenter__(self) -> "TaskApp":
        self._http = open_http(self._headers)
        try:
            await self._check_health(self._http)
        except BaseException:
            await self._http.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._http:
            await self._http.aclose()

    async def __call__(self, prompt: Prompt, session: AsyncSession) -> None:
        assert self._http is not None, "use it in `async with`"
        # An app that is told no temperature may ask for 0, which a training session refuses.
        sampling = {"temperature": session.sampling.temperature, "top_p": session.sampling.top_p}
        config = {"model": "policy"} | self._policy | session.limits | sampling | {"inference_url": session.base_url}
        body = {"run_id": secrets.token_hex(8), "env": environment(prompt), "policy": {"config": config}, "ops": []}
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        response = await self._http.post(f"{self.url}/rollout", json=body, timeout=timeout)
        if response.status_code != 200:
            await session.fail(f"the task app answered with status {response.status_code}")
            return
        rollout = msgspec.json.decode(response.content, type=_Rollout)
        if fault := _fault(rollout):
            raise RuntimeError(f"the task app {fault}")
        scores = {"outcome": rollout.metrics.outcome_score, "events": rollout.metrics.events_score}
        components = {name: score for name, score in scores.items() if score is not None and math.isfinite(score)}
        await session.finish(rollout.metrics.mean_return, components=components)

    async def _check_health(self, http: httpx.AsyncClient) -> None:
        try:
            response = await http.get(f"{self.url}/health", timeout=_HEALTH_SECONDS)
        except httpx.TransportError as error:
            raise Unreachable(f"The task app at {self.url} does not answer. {describe(error)}") from None
        if response.status_code in (400, 401, 403) or not _authorized(response.content):
            raise Invalid(f"The task app at {self.url} refuses the key, or needs one.", param="key")
        if response.status_code != 200:
            raise Unreachable(f"The task app at {self.url} answers /health with status {response.status_code}.")


def _authorized(health: bytes) -> bool:
    try:
        return msgspec.json.decode(health, type=_Health).authorized
    except msgspec.DecodeError:
        return True


def _fault(rollout: _Rollout) -> str | None:
    if rollout.aborted:
        return "aborted the rollout"
    # An exception with no message, such as a timeout's, is reported as "".
    errors = (step.info.get("error") for each in rollout.trajectories for step in each.steps if step.info)
    return next((f"reported an error: {error}" for error in errors if error is not None and error is not False), None)
