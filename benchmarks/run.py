"""The router's cost against an engine that answers at once, beside any running peers. Prints Markdown.

A figure is CPU time, user and system, of all a system's processes and threads. A round has phases that do not overlap:
create the sessions, run the turns, finish, pull, delete. Each is measured from its first request until the system has
gone quiet after its last answer. Making the text, loading the engine and checking the records fall outside. Every
answer is compared with what the engine sent, as is every record of the router and a sample of each peer's. A failed
call or a wrong record ends the run, once a peer has had two more tries. The router's store is in TMPDIR: use a disk.
"""

import argparse
import gc
import os
import platform
import resource
import shlex
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import uvloop
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks import client, comparison, extremes, variants
from benchmarks.corpus import Corpus
from benchmarks.meter import Meter
from benchmarks.rigs import Bench
from benchmarks.systems import PEERS, Failed, Router
from router.options import DEFAULT_MODEL, is_loopback

_PARTS = {"comparison": comparison, "variants": variants, "extremes": extremes, "client": client}
_QUICK_SHRINK = 8


def _running(text: str) -> tuple[str, int]:
    url, _, pid = text.rpartition(",")
    if not (is_loopback(urlsplit(url).hostname) and pid.isdigit()):
        raise argparse.ArgumentTypeError("must be URL,PID, with a URL on loopback")
    return url.rstrip("/"), int(pid)


def _peer(text: str) -> tuple[str, str, int]:
    name, _, place = text.partition("=")
    if name.partition(":")[0] not in PEERS:
        raise argparse.ArgumentTypeError(f"the kind must be one of {', '.join(PEERS)}")
    return name, *_running(place)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.run",
        description=__doc__,
        epilog="workloads:\n" + "\n".join(f"  {name}: {' '.join(part.NAMES)}" for name, part in _PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, [name for part in _PARTS.values() for name in part.NAMES]
    add(
        "--only", nargs="+", choices=[*_PARTS, *names], default=names, metavar="NAME", help="workloads, or sets of them"
    )
    add("--rounds", type=int, choices=range(1, 101), metavar="N", help="default: 3")
    add("--quick", action="store_true", help="one round, with an eighth of the sessions")
    add("--seed", type=int, default=0, help="chooses the text")
    add("--serve", type=shlex.split, default=[], metavar="FLAGS", help="further flags, as --serve='--cache-mb 64'")
    add("--command", type=shlex.split, help="what stands for `python -m router`, such as the same under a profiler")
    add("--router", type=_running, metavar="URL,PID", help="a running router, for workloads that need no special one")
    add("--count", type=int, action="append", default=[], metavar="PID", help="count this as the router's: a database")
    add("--peer", type=_peer, action="append", default=[], metavar="KIND[:LABEL]=URL,PID", help=", ".join(PEERS))
    add("--engine-port", type=int, default=0, help="the port on 127.0.0.1 at which --router and peers call the engine")
    return parser


async def _run(options: argparse.Namespace) -> None:
    model = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"], ignore_patterns=["*/*"]))
    async with AsyncExitStack() as stack:
        # Two seconds is well within any server's own limit on an idle connection.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        timeout = aiohttp.ClientTimeout(total=600)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector, timeout=timeout))
        attached = None
        if options.router:
            attached = Router("rollout-router", options.router[0], Meter(options.router[1], *options.count), http)
        bench = Bench(
            model=model,
            corpus=Corpus(Tokenizer.from_file(str(model / "tokenizer.json")), options.seed),
            http=http,
            stack=stack,
            rounds=options.rounds or (1 if options.quick else 3),
            shrink=_QUICK_SHRINK if options.quick else 1,
            command=[*(options.command or [sys.executable, "-m", "router"]), "serve", *options.serve],
            engine_port=options.engine_port,
            attached=attached,
            counted=options.count,
            peers=[PEERS[name.partition(":")[0]](name, url, Meter(pid), http) for name, url, pid in options.peer],
        )
        size = ", an eighth of the sessions" if options.quick else ""
        machine = f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}"
        print(f"{machine}. Seed {options.seed}, rounds: {bench.rounds}{size}.\n", flush=True)
        for title, part in _PARTS.items():
            if names := [name for name in part.NAMES if name in options.only or title in options.only]:
                await part.run(bench, names)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if (options.router or options.peer) and not options.engine_port:
        parser.error("--router and --peer need --engine-port, the port that they were given as their engine's")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.set_threshold(100_000)
    try:
        uvloop.run(_run(options))
    except Failed as error:
        sys.exit(f"The benchmark failed. {error}")


if __name__ == "__main__":
    main()
