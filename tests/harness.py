"""A router on a real uvicorn server, in this process or as a process of its own, and a session as its users see it."""

import asyncio
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from functools import cache

import httpx

from router.listener import listen
from router.model import load_model
from router.options import ServeOptions
from router.serve import Server, open_service

cached_model = cache(load_model)
# Making an SSL context takes httpx longer than most tests take.
SSL = httpx.create_ssl_context()


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def ok(response):
    assert response.is_success, response.text
    return response.json()


def refused(response, status, code=None):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "code", "param"}
    assert code in (None, error["code"]), error
    return error


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Session:
    def __init__(self, router, created):
        self.router = router
        self.created = created
        self.id = created["session_id"]
        self.base_url = created["base_url"]
        self.path = f"/sessions/{self.id}"

    async def post(self, messages, headers=None, **body):
        body = {"model": "any", "messages": messages, **body}
        return await self.router.http.post(f"{self.path}/v1/chat/completions", json=body, headers=headers)

    async def chat(self, messages, **body):
        """The reply's message."""
        return ok(await self.post(messages, **body))["choices"][0]["message"]

    async def finish(self, **outcome):
        return ok(await self.router.http.post(f"{self.path}/finish", json=outcome))

    async def samples(self):
        return ok(await self.router.http.get(f"{self.path}/samples?format=json"))["samples"]

    async def inspect(self):
        return ok(await self.router.http.get(self.path))


class BaseRouter:
    url = http = None

    async def session(self, **settings):
        return Session(self, ok(await self.http.post("/sessions", json=settings)))

    async def restart(self):
        """On the same port and data."""
        await self.stop()
        await self.start()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    def _client(self, admin_key):
        return httpx.AsyncClient(
            base_url=self.url,
            headers={"authorization": f"Bearer {admin_key}"} if admin_key else {},
            timeout=120,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            verify=SSL,
        )


class Router(BaseRouter):
    """On the test's own event loop. Takes the fields of `ServeOptions`."""

    def __init__(self, **options):
        self.options = {"port": 0, "drain_timeout": 1, **options, "model": str(options["model"])}
        self._stack = AsyncExitStack()

    async def start(self):
        options = ServeOptions(**self.options)
        self.model = cached_model(options.model, chat_template=options.chat_template, reply_format=options.reply_format)
        self.service = await self._stack.enter_async_context(open_service(options, self.model))
        listener = self._stack.enter_context(listen(options))
        self.options["port"] = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.options['port']}"
        server = Server(self.service)
        self._stack.push_async_callback(self._shut_down, server, asyncio.create_task(server.serve([listener])))
        self.http = await self._stack.enter_async_context(self._client(options.admin_key))

    async def stop(self):
        await self._stack.aclose()

    async def _shut_down(self, server, task):
        await until(lambda: server.started)
        server.should_exit = True
        await task


class RouterProcess(BaseRouter):
    """`rollout-router serve` with these arguments. `stop` is kill -9."""

    def __init__(self, *arguments, command=(sys.executable, "-m", "router"), admin_key=None, **popen):
        self._command = [*command, "serve", *map(str, arguments), *(["--admin-key", admin_key] if admin_key else [])]
        self._admin_key = admin_key
        self._popen = popen
        self._port = "0"
        self.process = None
        self.log = ""
        """What it wrote to stderr, once it has stopped."""

    async def start(self):
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = await asyncio.create_subprocess_exec(
            *self._command, "--port", self._port, stdout=subprocess.PIPE, stderr=self._stderr, **self._popen
        )
        found = re.search(r"http://\S+:(\d+)", (await self.process.stdout.readline()).decode())
        if not found:
            await self.stop()
            raise RuntimeError(f"The router did not start:\n{self.log}")
        self.url, self._port = found[0], found[1]
        self.http = self._client(self._admin_key)

    async def stop(self, how=signal.SIGKILL):
        if self._stderr.closed:
            return
        if self.process.returncode is None:
            self.process.send_signal(how)
        await self.process.communicate()
        if self.http:
            await self.http.aclose()
        with self._stderr:
            self._stderr.seek(0)
            self.log += self._stderr.read().decode()
