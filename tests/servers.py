"""PostgreSQL and nginx on loopback, as processes that a test can stop and start again."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
PROGRAMS = Path(os.environ.get("SERVERS_DIR", "~/.cache/rollout-router/servers")).expanduser() / "env"
PASSWORD = "database-secret"
_NOBODY = 65534


def program(name):
    if not (PROGRAMS / name).exists():
        raise RuntimeError(f"{PROGRAMS / name} is not installed. Run: {ROOT}/scripts/install-servers")
    return PROGRAMS.resolve() / name


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class _Server:
    process = None

    def __enter__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="rollout-router-")), free_port()
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def _launch(self, command, answers, **popen):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **popen)
        deadline = time.monotonic() + 120
        while not answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{self.log[-4000:]}")
            time.sleep(0.05)

    def _end(self, how):
        if self.process:
            self.process.send_signal(how)
            self.process.wait()


class Postgres(_Server):
    """Takes settings of the server. `stop` is a crash: the next start recovers from the log."""

    def __init__(self, **settings):
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", **settings}
        self._numbers = count()

    def _prepare(self):
        self._bin, self._user = program("bin/postgres").parent, {}
        if os.getuid() == 0:
            os.chown(self.folder, _NOBODY, _NOBODY)
            self._user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
        (self.folder / "password").write_text(PASSWORD)
        flags = ["--username=router", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        command = [self._bin / "initdb", "--pgdata=data", "--no-sync", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self.folder, **self._user)

    def start(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        ready = [self._bin / "pg_isready", "--quiet", "--host=127.0.0.1", f"--port={self.port}", "--username=router"]
        command = [self._bin / "postgres", "-D", "data", "-p", str(self.port), *settings]
        self._launch(command, lambda: subprocess.run(ready).returncode == 0, **self._user)

    def stop(self):
        self.signal_all(signal.SIGCONT)
        self._end(signal.SIGQUIT)

    def signal_all(self, number):
        """SIGSTOP makes it hang, and SIGCONT ends that."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(number)
            for child in psutil.Process(self.process.pid).children():
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)

    def url(self, name="postgres"):
        return f"postgresql://router:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"store_{next(self._numbers)}"
        query(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)


def query(url, sql):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


class Nginx(_Server):
    """The shipped configuration, with these replicas and another address to listen on."""

    def __init__(self, urls):
        self._replicas = "".join(f"server {url.removeprefix('http://')} max_fails=0;\n" for url in urls)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def _prepare(self):
        shipped = (ROOT / "docker/nginx.conf").read_text()
        assert shipped.count("listen 8000") == 1
        (self.folder / "nginx.conf").write_text(shipped.replace("listen 8000", f"listen 127.0.0.1:{self.port}"))
        (self.folder / "replicas.conf").write_text(self._replicas)
        (self.folder / "var/tmp/nginx").mkdir(parents=True)

    def start(self):
        command = [program("sbin/nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
        settings = "daemon off; pid pid;" + (" user root;" if os.getuid() == 0 else "")
        self._launch([*command, "-g", settings], (self.folder / "pid").exists)

    def stop(self):
        self._end(signal.SIGTERM)
