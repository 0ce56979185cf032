"""Which call answers an HTTP request: a new one, or the one that it retries. A 5xx is noted before it is sent."""

import asyncio
from contextlib import suppress

from router import metrics
from router.cache import OpenSession
from router.calls import Call
from router.completions import completion_of, steps_of
from router.dialects.protocol import ChatRequest, Completion
from router.problems import Problem, problem_of
from router.service import Service
from router.turn import take_turn
from sessions.errors import ContextOverflow, Forbidden, Invalid, NotFound, Unavailable
from sessions.session import LastCall
from sessions.store import doubts, sessions
from sessions.turns import CallKey, Turn


def call_for(service: Service, opened: OpenSession, request: ChatRequest, key: CallKey, *, retry: bool) -> Call:
    retry = opened.recorded and (retry or key.idempotency_key is not None)
    running = service.running.setdefault(opened.session.id, [])
    if retry:
        for call in reversed(running):
            if call.result is None and _repeats(key, call.key):
                metrics.joined_retries.inc()
                return call
    if not opened.recorded:
        metrics.unrecorded_calls.inc()
    call = Call(key, service.options.retry_grace if opened.recorded else 0)
    call.task = asyncio.create_task(_run(service, opened, request, call, retry))
    running.append(call)
    call.task.add_done_callback(lambda _: _forget(service, opened.session.id, call))
    return call


def abort_calls(service: Service, session_id: str, problem: Problem) -> None:
    for call in service.running.get(session_id, ()):
        call.abort(problem)


async def note_failure(service: Service, session_id: str, error: Exception) -> Problem:
    """Record what a failed call means for its session, and give what the agent is told."""
    problem = problem_of(error)
    if isinstance(error, Forbidden | NotFound):
        service.cache.drop(session_id)
    elif isinstance(error, ContextOverflow):
        await _note(service, session_id, "overflow")
    elif problem.status >= 500:
        await note_outage(service, session_id)
    return problem


async def note_departure(service: Service, session_id: str, call: Call) -> None:
    """The last client of a call has left before its end."""
    if call.task is None:
        with suppress(Unavailable):
            await service.database.write(doubts.note_unheard, session_id)
    elif service.pool.holding:
        # A client that tired of waiting for the engines met an outage, though it saw no 5xx.
        await note_outage(service, session_id)


async def note_outage(service: Service, session_id: str) -> None:
    service.unnoted_outages.add(session_id)
    await _note(service, session_id, "error")


async def _note(service: Service, session_id: str, ending: LastCall) -> None:
    with suppress(Unavailable):
        await service.database.write(sessions.note_call, session_id, ending)
        service.unnoted_outages.discard(session_id)


async def _run(service: Service, opened: OpenSession, request: ChatRequest, call: Call, retry: bool) -> None:
    session_id, body = opened.session.id, call.key.body_hash
    try:
        if retry and (stored := await _stored_attempt(service, opened, call.key)):
            await service.database.write(sessions.note_call, session_id, "answered")
            metrics.joined_retries.inc()
            completion = await _completion(service, request, stored)
            call.key, call.prompt_tokens, call.steps = completion.call, completion.prompt_tokens, steps_of(completion)
        else:
            opened.unanswered[body] = len(opened.tree.turns)
            completion = await _completion(service, request, await take_turn(service, opened, request, call))
            opened.unanswered.pop(body, None)
        service.unnoted_outages.discard(session_id)
        call.settle(completion)
    except Exception as error:
        call.task = None
        call.settle(await note_failure(service, session_id, error) if opened.recorded else problem_of(error))


async def _completion(service: Service, request: ChatRequest, turns: list[Turn]) -> Completion:
    if request.top_logprobs is None:
        return completion_of(turns, service.model.vocabulary, logprobs=False)
    return await asyncio.to_thread(completion_of, turns, service.model.vocabulary, logprobs=True)


async def _stored_attempt(service: Service, opened: OpenSession, key: CallKey) -> list[Turn]:
    await service.cache.refresh(opened)
    # A call that failed may have been stored all the same, if the store was lost during its commit.
    first = 0 if key.idempotency_key else opened.unanswered.get(key.body_hash, 0)
    turns = [turn for _, turn in sorted(opened.tree.turns.items())[first:] if _repeats(key, turn.exchange.call)]
    return [turn for turn in turns if turn.exchange.call.id == turns[-1].exchange.call.id]


def _repeats(key: CallKey, earlier: CallKey) -> bool:
    if key.idempotency_key != earlier.idempotency_key:
        return False
    if key.idempotency_key is not None and key.body_hash != earlier.body_hash:
        raise Invalid("This Idempotency-Key was used with another body.", code="idempotency_key_reused")
    return key.body_hash == earlier.body_hash


def _forget(service: Service, session_id: str, call: Call) -> None:
    running = service.running[session_id]
    running.remove(call)
    if not running:
        del service.running[session_id]
