"""What the dashboard costs on a large store: python -m benchmarks.dashboard MODEL_DIR CHROMIUM"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.async_api import async_playwright

from tests.fake_sglang import FakeSGLang
from tests.harness import Router, RouterProcess
from tests.router.dashboard import large

REPEATS = 20
READS = (
    "overview",
    "queues/1/batches",
    "sessions",
    "sessions?min_reward=2",
    "sessions?order=highest",
    "sessions/1",
    "sessions/1/turns/1000/branch",
    "sessions/2/turns/0/branch",
    "sessions/2/turns/0/masks/9000",
)
VIEWS = {"": ".charts svg", "sessions": "tbody", "sessions/1": ".message", "sessions/2?show=logprob": ".block span"}


def thread_seconds(process):
    """The CPU time of the event loop's thread, and of all threads."""
    times = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
    return times[process.pid], sum(times.values())


async def measure_read(router, path):
    process = psutil.Process(router.process.pid)
    before = thread_seconds(process)
    for _ in range(REPEATS):
        response = (await router.http.get(f"/ui/api/{path}")).raise_for_status()
    loop, total = [(now - then) * 1000 / REPEATS for now, then in zip(thread_seconds(process), before, strict=True)]
    print(f"{path:32} {total:6.1f} ms of CPU, {loop:4.1f} on the event loop, {len(response.content):9,} bytes")


async def measure_view(browser, url, view, drawn):
    page = await browser.new_page(viewport={"width": 1400, "height": 900})
    tools = await page.context.new_cdp_session(page)
    await tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    start = time.monotonic()
    await page.goto(f"{url}/ui/#/{view}")
    await page.wait_for_selector(drawn)
    elapsed = time.monotonic() - start
    metrics = {each["name"]: each["value"] for each in (await tools.send("Performance.getMetrics"))["metrics"]}
    print(f"#/{view:30} {metrics['TaskDuration'] * 1000:6.0f} ms of the page's CPU, drawn in {elapsed:.1f} s")
    await page.close()


async def main(model, chromium, data):
    async with FakeSGLang(Path(model), context_length=131_072) as fake:
        async with Router(model=model, engine=[fake.url], data_dir=data) as router:
            await large.wide_session(router, 1000)
            await large.long_session(router, fake, 100_000)
            await large.many_batches(router, 5000)
            await large.many_sessions(router, 100_000)
        served = RouterProcess("--model", model, "--engine", fake.url, "--data-dir", data)
        async with served as router, async_playwright() as playwright:
            for path in READS:
                await measure_read(router, path)
            browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
            for view, drawn in VIEWS.items():
                await measure_view(browser, router.url, view, drawn)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(*sys.argv[1:], folder))
