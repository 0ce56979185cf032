import asyncio
import re
from contextlib import asynccontextmanager, suppress
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"


@asynccontextmanager
async def running(*command, log, **popen):
    """A process whose output goes to the file `log`. It is killed when the block ends."""
    with log.open("wb") as file:
        process = await asyncio.create_subprocess_exec(*map(str, command), stdout=file, stderr=file, **popen)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@asynccontextmanager
async def task_app(*command, log, **popen):
    """The URL of a task app on a free port of loopback."""
    async with running(*command, "--host", "127.0.0.1", "--port", 0, log=log, **popen) as process:
        async with asyncio.timeout(120):
            while not (found := re.search(r"running on (http://\S+) ", log.read_text())):
                assert process.returncode is None, log.read_text()
                await asyncio.sleep(0.05)
        yield found[1]


def submit(answer):
    return f'<tool_call>\n{{"name": "math_submit", "arguments": {{"answer": "{answer}"}}}}\n</tool_call>'
