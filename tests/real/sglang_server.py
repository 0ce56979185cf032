"""The real SGLang server, on the CPU, as a process that a test can kill and start again."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

SCRIPT = Path(__file__).parents[2] / "scripts" / "sglang-cpu"
FOLDER = Path(os.environ.get("SGLANG_DIR", "~/.cache/rollout-router/sglang")).expanduser()


class SGLangServer:
    """`with SGLangServer("--incremental-streaming-output") as server:` gives `server.url` once the server is ready."""

    model_dir = FOLDER / "model"

    def __init__(self, *args, env=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [SCRIPT, "serve", FOLDER, str(port), "--sleep-on-idle", *args]
        self._env = os.environ | (env or {})
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, timeout=600):
        """Start with the launch weights, always on the same port."""
        if not self.model_dir.exists():
            raise RuntimeError(f"SGLang is not installed. Run: {SCRIPT} install {FOLDER}")
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
            )
            try:
                self._wait_until_ready(time.monotonic() + timeout, log)
            except BaseException:
                self.kill()
                raise

    def kill(self):
        """kill -9 the server and its workers."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    def restart(self):
        self.kill()
        self.start()

    def _wait_until_ready(self, deadline, log):
        with httpx.Client(trust_env=False) as client:
            while self._process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if client.get(self.url + "/ready").status_code == 200:
                        return
                time.sleep(0.5)
        log.seek(0)
        raise RuntimeError(f"SGLang did not start:\n{log.read()[-4000:].decode(errors='replace')}")
