"""One SGLang server. A request that is given up here is aborted there, and no call waits on a server that has gone."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import timedelta

from pyreqwest.exceptions import PyreqwestError
from pyreqwest.response import Response
from tokenizers import Tokenizer

from engines.errors import Damaged, Faulty, Misfit, NotReady, Unreachable
from engines.protocol import Limits, Piece, Request, Status
from engines.sglang import admission, wire
from engines.sglang.control import Control
from engines.sglang.reader import Reader
from engines.sglang.transport import cancellable, events, open_client, streamed

logger = logging.getLogger(__name__)

_COMMAND_SECONDS = 120
"""The scheduler takes commands between steps, and a long prefill is one step."""
_LOAD_SECONDS = 3600


class SGLangEngine:
    def __init__(
        self,
        url: str,
        *,
        tokenizer: Tokenizer,
        vocab_size: int,
        key: str | None = None,
        experts: tuple[int, int] | None = None,
        indexer: tuple[int, int] | None = None,
    ) -> None:
        self.name = url
        self._url = url.rstrip("/")
        self._tokenizer = tokenizer
        self._model = wire.Model(vocab_size, experts, indexer)
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._control = Control(self._url, headers)
        self._client = open_client(headers)
        self._incremental = False
        self._version = 0
        self._streams = 0
        self._aborts: set[asyncio.Task[None]] = set()

    async def check(self) -> Limits:
        try:
            self._version, _ = await self._control.version()
            info = await self._server_info()
            admission.check_settings(self.name, info, self._model)
            await admission.check_vocabulary(self._control, self._tokenizer, self._model.vocab_size)
        except Faulty as error:
            raise Misfit(str(error)) from error
        self._incremental = info.incremental_streaming_output
        if not await self._control.ready():
            raise NotReady(f"Engine {self.name} is paused or still starting, so it cannot be checked yet", info.limits)
        await admission.check_sampling(self._control, self._tokenizer, self._model)
        if not self._incremental:
            logger.info("Engine %s would stream far more cheaply with --incremental-streaming-output", self.name)
        return info.limits

    async def status(self) -> Status:
        # In this order, an engine that is updated between the two calls is not taken for running on old weights.
        ready = await self._control.ready()
        try:
            self._version, labelled = await self._control.version()
        except Faulty as error:
            raise Unreachable(str(error)) from error
        return Status(self._version, paused=not ready, labelled=labelled)

    async def generate(self, request: Request) -> AsyncGenerator[Piece, None]:
        # The server aborts by prefix, and aborts a stream's ID again after its end: so IDs are fresh and equally long.
        rid = random.randbytes(16).hex()
        cumulative = request.stream and not self._incremental
        reader = Reader(self.name, self._model, request, cumulative=cumulative, version=self._version)
        body = wire.encode(request, rid, incremental=self._incremental, streams=self._streams)
        self._streams += request.stream
        try:
            post = self._client.post(self._url + "/generate").body_bytes(body)
            if request.stream:
                async with streamed(post) as response, aclosing(self._pieces(response, reader)) as pieces:
                    while not (piece := await anext(pieces)).finish:
                        yield piece
            else:
                piece = await _whole(await cancellable(post.build().send()), reader)
        except PyreqwestError as error:
            raise Unreachable(f"Engine {self.name} did not finish its answer: {error.message}") from error
        finally:
            self._streams -= request.stream
            if not reader.ended:
                task = asyncio.create_task(self._abort(rid))
                self._aborts.add(task)
                task.add_done_callback(self._aborts.discard)
        self._version = reader.version
        yield piece

    async def pause(self) -> str:
        was_running = await self._control.ready()
        deadline = time.monotonic() + _COMMAND_SECONDS
        while True:
            await self._control.call("/pause_generation", {"mode": "retract"}, timeout=_COMMAND_SECONDS)
            try:
                # The pause is answered before the scheduler has heard of it. The flush is answered by the scheduler.
                await self._flush()
            except Faulty:
                if not was_running:
                    raise
                # A request whose grammar is compiling blocks every flush, and only a running scheduler moves it on.
                await self._control.call("/continue_generation", {}, timeout=_COMMAND_SECONDS)
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.1)
            else:
                return bytes((await self._server_info()).startup_time).decode()

    async def load(self, model_path: str, version: int) -> None:
        await self._flush()
        body = {"model_path": model_path, "weight_version": str(version)}
        try:
            await self._control.call("/update_weights_from_disk", body, timeout=_LOAD_SECONDS)
        except Faulty as error:
            if "Rolling back" in str(error) or "Weights were updated" in str(error):
                raise Damaged(str(error)) from error
            raise
        self._version = version

    async def label(self, version: int) -> None:
        await self._flush()
        body = {"new_version": str(version), "abort_all_requests": False}
        await self._control.call("/update_weight_version", body, timeout=_COMMAND_SECONDS)
        self._version = version

    async def resume(self) -> None:
        await self._control.call("/continue_generation", {}, timeout=_COMMAND_SECONDS)
        if not await self._control.ready():
            # Anyone's call to /health during the pause has failed, and the server is not ready until one passes.
            await self._control.send("/health", timeout=_COMMAND_SECONDS)

    async def close(self) -> None:
        await asyncio.gather(*self._aborts)
        await self._client.close()
        await self._control.close()

    async def _server_info(self) -> admission.ServerInfo:
        return await self._control.read(admission.ServerInfo, "/server_info", timeout=_COMMAND_SECONDS)

    async def _flush(self) -> None:
        await self._control.call("/flush_cache", {}, timeout=_COMMAND_SECONDS)

    async def _pieces(self, response: Response, reader: Reader) -> AsyncGenerator[Piece, None]:
        if response.status != 200:
            yield await _whole(response, reader)
        async with aclosing(events(response)) as stream:
            async for event in stream:
                piece = reader.read(event)
                if reader.ended:
                    # Only a connection that was read to its end is used again.
                    await anext(stream, None)
                if piece.finish or len(piece.tokens):
                    yield piece
        raise Unreachable(f"Engine {self.name} ended a stream before its reply was finished")

    async def _abort(self, rid: str) -> None:
        """Thousands can be due at once, so they go by the same client as the requests."""
        try:
            post = self._client.post(self._url + "/abort_request").body_json({"rid": rid})
            await cancellable(post.timeout(timedelta(seconds=5)).build().send())
        except PyreqwestError as error:
            logger.debug("Engine %s did not take an abort: %s", self.name, error.message)


async def _whole(response: Response, reader: Reader) -> Piece:
    body = memoryview(await cancellable(response.bytes()))
    return reader.read(body) if response.status == 200 else reader.read_error(response.status, bytes(body))
