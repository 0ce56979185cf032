"""Runs in the frameworks' own environment: python run.py PROGRAM.

Each line of input is [the name of a function of PROGRAM, a base_url, whether to stream]. Each line of output is that
function's answer, with the hosts other than loopback that the process has tried to reach. It reaches none of them.
"""

import asyncio
import inspect
import json
import sys
from importlib import import_module

other_hosts = []


def keep_to_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        other_hosts.append(str(host))
        raise OSError(f"{host} is not the router")


def main():
    sys.addaudithook(keep_to_loopback)
    answers, sys.stdout = sys.stdout, sys.stderr
    program = import_module(sys.argv[1])
    with asyncio.Runner() as runner:
        for name, base_url, stream in map(json.loads, sys.stdin):
            answer = getattr(program, name)(base_url, stream)
            answer = runner.run(answer) if inspect.iscoroutine(answer) else answer
            print(json.dumps({"answer": answer, "other_hosts": other_hosts}), file=answers, flush=True)


if __name__ == "__main__":
    main()
