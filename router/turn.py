"""One turn from end to end: resolve sampling, find the parent, render the rest, generate, store."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass

from engines.errors import Faulty
from engines.pieces import join
from engines.protocol import Piece, Request
from router import metrics
from router.cache import OpenSession
from router.calls import Call
from router.completions import spell_out
from router.dialects.protocol import ChatRequest, Step
from router.prompting import Window, conversation, grammar_for, named_turn, place, render, stop_tokens_for
from router.service import Service
from sessions.messages import Message
from sessions.replies.reader import ReplyReader
from sessions.sampling import Sampling, resolve
from sessions.store import turns as turn_store
from sessions.tree import Draft
from sessions.turns import BranchReason, Exchange, Ints, Trace, Turn


@dataclass(slots=True)
class _Plan:
    """What all the choices of a call share."""

    request: ChatRequest
    draft: Draft
    context: Ints
    sampling: Sampling
    order: Request


async def take_turn(service: Service, opened: OpenSession, request: ChatRequest, call: Call) -> list[Turn]:
    model, session, tree = service.model, opened.session, opened.tree
    settings, limits = session.settings, service.pool.limits or await service.pool.first_limits()
    window = Window.of(limits, settings)
    sampling = resolve(settings, request.sampling, mask_limit=limits.mask_size)

    draft, messages = await find_parent(service, opened, request)
    with tree.drafting(draft):
        context = await render(model, draft, messages, window)
        prompt = draft.prompt(context)
        room = window.room_after(len(prompt))
        grammar = grammar_for(model, draft.frame, request.demands, prompt)
        if grammar is not None:
            sampling = resolve(settings, request.sampling, mask_limit=limits.mask_size, grammar=True)
        first_row = None if settings.evaluation else max(len(prompt) - len(context) - 1, 0)
        order = Request(
            tokens=prompt,
            max_new_tokens=min(request.max_tokens or room, room),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=sampling.logit_bias,
            masks=sampling.masks,
            stop=request.stop,
            stop_tokens=stop_tokens_for(model, request.demands) + request.stop_tokens,
            grammar=grammar,
            top_logprobs=request.top_logprobs or 0,
            experts_from=first_row if service.options.routed_experts else None,
            indexer_from=first_row if service.options.indexer_topk else None,
            adapter=settings.adapter,
            stream=request.stream,
        )
        call.prompt_tokens = len(prompt)
        plan = _Plan(request, draft, context, sampling, order)
        draws = await _draw_all(service, opened, plan, call)

        await call.seal()
        branch, draft.answered = tree.branch_reason(draft), True
        made = [_turn(plan, call, *draw, "repeated" if index else branch) for index, draw in enumerate(draws)]
        turns = [turn for turn, _ in made]
        if opened.recorded:
            rows = [turn_store.to_row(*pair) for pair in made]
            first = await service.database.write_together(turn_store.add, (session, rows))
            for number, turn in enumerate(turns, first):
                turn.number = number
                metrics.count_turn(turn)
            service.cache.grow(opened, turns)
    return turns


async def find_parent(service: Service, opened: OpenSession, request: ChatRequest) -> tuple[Draft, tuple[Message, ...]]:
    """A reply that this process does not know may have been sampled by another, so the store has the last word."""
    tree, settings = opened.tree, opened.session.settings
    if opened.recorded and request.previous is not None and named_turn(tree, request.previous) is None:
        await service.cache.refresh(opened)
    messages = conversation(tree, request)
    draft = place(service.model, settings, tree, request.frame, messages)
    if opened.recorded and any(message.role == "assistant" for message in draft.messages):
        known = len(tree.turns)
        await service.cache.refresh(opened)
        if len(tree.turns) > known:
            draft = place(service.model, settings, tree, request.frame, messages)
    return draft, messages


async def _draw_all(service: Service, opened: OpenSession, plan: _Plan, call: Call) -> list[tuple[Piece, ReplyReader]]:
    if plan.request.choices == 1:
        return [await _draw(service, opened, plan, call, 0)]
    tasks = [asyncio.create_task(_draw(service, opened, plan, call, index)) for index in range(plan.request.choices)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _draw(
    service: Service, opened: OpenSession, plan: _Plan, call: Call, choice: int
) -> tuple[Piece, ReplyReader]:
    request, order, vocabulary = plan.request, plan.order, service.model.vocabulary
    reader = ReplyReader(
        service.model.reply_format,
        vocabulary,
        frame=plan.draft.frame,
        demands=request.demands,
        prompt=order.tokens,
        stop=order.stop,
        stop_tokens=order.stop_tokens,
    )
    pieces = []
    async with aclosing(
        service.pool.generate(order, session=opened.session.id, group=opened.session.group_id)
    ) as reply:
        async for piece in reply:
            pieces.append(piece)
            step = Step(choice, reader.feed(piece.tokens))
            if request.stream:
                if request.top_logprobs is not None:
                    step.logprobs = spell_out(vocabulary, piece.tokens, piece.logprobs, piece.top_logprobs)
                call.publish(step)
    held_back = reader.finish()
    if request.stream:
        call.publish(Step(choice, held_back))
    whole = join(pieces)
    if whole.continued:
        metrics.continued_replies.inc()
    return whole, reader


def _turn(
    plan: _Plan, call: Call, piece: Piece, reader: ReplyReader, branch: BranchReason | None
) -> tuple[Turn, Trace]:
    if not len(piece.tokens):
        raise Faulty("The engine finished without sampling a token.")
    draft, reply = plan.draft, reader.message
    cut = piece.finish == "length" and reader.matched_stop is None
    exchange = Exchange(
        call=call.key,
        frame=None if draft.path else draft.frame,
        messages=draft.messages,
        reply=reply,
        sampling=plan.sampling,
        finish_reason="length" if cut else "tool_calls" if reply.tool_calls else "stop",
        matched_stop=reader.matched_stop,
        branch=branch,
        has_instructions=plan.request.instructions is not None,
        prompt_tokens=len(plan.order.tokens),
        cached_tokens=piece.cached_tokens,
        top_logprobs=piece.top_logprobs,
    )
    turn = Turn(
        parent=draft.parent, exchange=exchange, context=plan.context, sampled=piece.tokens, logprobs=piece.logprobs
    )
    trace = Trace(
        versions=piece.versions,
        mask_sizes=piece.mask_sizes,
        mask_ids=piece.mask_ids,
        routed_experts=piece.experts,
        indexer_topk=piece.indexer,
    )
    return turn, trace
