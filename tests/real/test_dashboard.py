"""The dashboard in real Chromium. Every test also checks that no script failed and no request left the router."""

import json
import os
import re
import shutil
from urllib.parse import quote

import pytest
from playwright.async_api import async_playwright, expect

from tests.fake_sglang import FakeSGLang, Reply
from tests.harness import Router, ok, user
from tests.router.dashboard import large
from tests.trainer import FAILED, cut, delete, new_group, played, until_empty

KEY = "the-admin-key"
HOSTILE = "</pre><img src=/planted onerror=hit=1><script>hit=1</script>\"'&amp; [a](javascript:hit=1)"

expect.set_options(timeout=30_000)


@pytest.fixture
async def fake(model_dir):
    async with FakeSGLang(model_dir, context_length=131_072) as fake:
        yield fake


@pytest.fixture
async def router(model_dir, fake, tmp_path):
    async with Router(model=model_dir, engine=[fake.url], data_dir=tmp_path, admin_key=KEY) as router:
        yield router


@pytest.fixture
async def page(router):
    names = (
        [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else ["chromium", "chromium-browser", "google-chrome"]
    )
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "No Chromium was found. Run scripts/install-browser, or set CHROMIUM."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        page = await browser.new_page(viewport={"width": 1400, "height": 900})
        page.addresses, page.faults = [], []
        page.on("request", lambda request: page.addresses.append(request.url))
        page.on("pageerror", lambda error: page.faults.append(error.stack))
        # The browser reports a refused or failed request on the console too, and some tests cause those.
        page.on("console", lambda line: line.text.startswith("Failed to load") or page.faults.append(line.text))
        yield page
        await browser.close()
    assert page.faults == []
    assert page.addresses
    for address in page.addresses:
        assert re.match(rf"{re.escape(router.url)}/(ui|evals)", address)
        assert KEY not in address


async def enter(page, key):
    await page.get_by_label("Admin key").fill(key)
    await page.keyboard.press("Enter")


async def visit(page, router, view=""):
    await page.goto(f"{router.url}/ui#/{view}")
    await enter(page, KEY)


def card(page, title):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=title, exact=True))


def colours(locator):
    return locator.evaluate_all("all => all.map((each) => getComputedStyle(each).backgroundColor)")


async def test_the_key_is_asked_for_kept_by_the_tab_alone_and_forgotten(page, router):
    await page.goto(f"{router.url}/ui")
    await enter(page, "wröng 鍵")
    await expect(page.get_by_text("The router refused that key.")).to_be_visible()
    await enter(page, KEY)
    await page.reload()
    for words in ("Ready for rollouts", "No queue yet", "No batch has been cut", "No evals", "1 of 1 healthy"):
        await expect(page.get_by_text(words)).to_be_visible()
    assert await page.context.cookies() == []
    assert KEY not in page.url + await page.content() + await page.evaluate("JSON.stringify(localStorage)")
    await page.get_by_role("button", name="Forget key").click()
    await expect(page.get_by_label("Admin key")).to_be_focused()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_a_router_with_no_key_asks_for_none(page, router):
    router.options["admin_key"] = None
    await router.restart()
    await page.goto(f"{router.url}/ui/#/sessions")
    await expect(page.get_by_text("No sessions are stored")).to_be_visible()


async def test_a_flat_reward_leads_to_the_replies_in_one_click(page, router, fake):
    await visit(page, router)
    await expect(page.get_by_text("Ready for rollouts")).to_be_visible()
    await played(router, [0, 1], queue="other")
    fake.replies += ["I cannot say."] * 8
    for _ in range(4):
        await played(router, [0, 0])
    await expect(page.locator(".finding.problem")).to_contain_text("4 of the last 4 groups are dropped")
    await expect(card(page, "Queues")).to_contain_text("4 all zero")
    await page.get_by_role("link", name="Read sessions").click()
    await expect(page.locator("tbody tr")).to_contain_text(["I cannot say."] * 8)
    await expect(page.locator("tbody tr")).to_have_count(8)


async def test_curves_grow_and_give_their_values_to_the_pointer_and_the_keys(page, router):
    await played(router, [0, 1])
    await cut(router, "first", 1)
    for step, reward in [(0, 0.125), (10, 0.375)]:
        ok(await router.http.put(f"/evals/held-out-{step}", json={"step": step, "groups": 1}))
        await played(router, [reward], eval=f"held-out-{step}")
    await visit(page, router)
    await expect(card(page, "Reward").locator(".latest")).to_have_text("0.5")
    await played(router, [0, 0])
    await played(router, [0, 1])
    await cut(router, "second", 1)
    await expect(card(page, "Reward").locator(".latest")).to_have_text("0.25")
    await expect(card(page, "Groups dropped").locator(".latest")).to_have_text("50%")
    tooltip = page.locator("#tooltip")
    await card(page, "Reward").locator(".plot").press("End")
    await expect(tooltip).to_have_text("Batch 2: secondall rollouts0.25trained0.5")
    await page.keyboard.press("ArrowLeft")
    await expect(tooltip).to_contain_text("Batch 1: first")
    await card(page, "By step").locator(".plot").hover(position={"x": 500, "y": 50})
    await expect(tooltip).to_have_text("Step 10held-out0.375")
    await delete(router, "/queues/default")
    await expect(page.get_by_text("No batch has been cut")).to_be_visible()


async def test_a_pause_and_an_outage_show_and_pass(page, router):
    await visit(page, router)
    ok(await router.http.post("/weights/pause"))
    await expect(card(page, "Engines")).to_contain_text("paused")
    await router.stop()
    await expect(page.locator("#outage")).to_contain_text("The router does not answer")
    await router.start()
    ok(await router.http.post("/weights/resume", json={"version": 7}))
    await expect(page.get_by_text("weights version 7")).to_be_visible()
    await expect(page.locator("#outage")).to_be_empty()


async def test_filters_are_in_the_address_and_an_id_is_not(page, router):
    group = await played(router, [0.25, 1, FAILED, 0.75])
    await visit(page, router, "sessions")
    await page.get_by_label("Min reward").fill("0.5")
    await page.keyboard.press("Enter")
    await page.get_by_label("Order").select_option("highest")
    await page.reload()
    await expect(page.locator("tbody b")).to_have_text(["1", "0.75"])
    await page.get_by_role("link", name="Failed").click()
    await page.get_by_role("link", name="Clear the filters").click()
    await page.get_by_role("link", name="Failed").click()
    await expect(page.locator("tbody .error")).to_have_text(["crashed"])
    await page.go_back()
    await page.get_by_label("Start of a session's ID").fill(group.sessions[0].id)
    await expect(page.locator("tbody b")).to_have_text(["0.25"])
    await page.locator("tbody a").click()
    await expect(page.locator(".facts")).to_contain_text("waiting in default")
    assert "rrs_" not in page.url
    await cut(router, "b", 1)
    await delete(router, "/batches/b")
    await until_empty(router, "sessions")
    await page.reload()
    await expect(page.get_by_text("freed when its batch is acknowledged")).to_be_visible()


async def test_an_open_session_grows_into_a_tree_that_the_keys_walk(page, router, fake):
    session = await router.session()
    await visit(page, router, "sessions/1")
    await expect(page.get_by_text("No turns")).to_be_visible()
    fake.replies += ["Root", "First draw", "Second draw"]
    history = [user("Go"), await session.chat([user("Go")]), user("On")]
    await session.chat(history)
    await session.chat(history)
    await expect(page.get_by_role("treeitem")).to_contain_text(["Root", "First draw", "repeatedSecond draw"])
    await expect(page.locator(".message pre")).to_have_text(["Go", "Root", "On", "First draw"])
    await page.get_by_role("tree").press("End")
    await expect(page.locator(".message pre")).to_have_text(["Go", "Root", "On", "Second draw"])
    await expect(page.locator(".reader")).to_contain_text("The same request was made again")
    await page.get_by_role("link", name="Loss mask").click()
    await page.reload()
    await expect(page.locator(".tokens")).to_contain_text("Second draw")
    shared, trained = [await colours(page.locator(f".tokens [data-turn='{turn}'] .sampled")) for turn in (0, 2)]
    assert len({*shared}) == len({*trained}) == 1
    assert shared[0] != trained[0]


async def test_tokens_show_what_was_recorded(page, router, fake):
    session = await router.session(top_k=20)
    fake.replies.append(Reply("one two three four 🦊", abort_after=2, next_version=1))
    await session.chat([user("Go")])
    [sample] = await session.samples()
    first = sample["loss_mask"].index(1)
    await visit(page, router, "sessions/1?show=version")
    sampled, tooltip = page.locator(".tokens .sampled"), page.locator("#tooltip")
    await expect(sampled).to_have_text(["one", "two", "three", "four", "🦊", "<|im_end|>"])
    by_version = await colours(sampled)
    assert by_version[0] == by_version[1] != by_version[2] == by_version[3]
    await page.get_by_role("link", name="Logprob").click()
    await expect(page.locator("[data-colour=logprob]")).to_be_visible()
    assert await colours(sampled) != by_version
    await sampled.first.hover()
    await expect(tooltip).to_contain_text(f"logprob{sample['logprobs'][first]:.4g}")
    mask = sample["mask_ids"][: sample["mask_sizes"][first]]
    assert await tooltip.locator(".mask .drawn").text_content() == '"one"'
    shown = await tooltip.locator(".mask code").all_text_contents()
    assert [json.loads(text) for text in shown] == [fake.tokenizer.decode([id], False) for id in mask]
    await page.locator(".tokens .split").hover()
    await expect(tooltip).to_contain_text(re.compile(r"🦊 is split over \d tokens.*F0"))
    await page.locator(".tokens").press("ArrowRight")
    await expect(tooltip).to_contain_text('"<|im_end|>"')


async def test_hostile_text_stays_text_everywhere(page, router, fake):
    name = f"{HOSTILE}#?%/.."
    group = await new_group(router, 3, queue=name, prompt_id=name, metadata={HOSTILE: HOSTILE})
    call = {"id": "c", "type": "function", "function": {"name": HOSTILE, "arguments": json.dumps({"a": HOSTILE})}}
    history = [
        user(f"{HOSTILE}\u202e\u200fback\x1b[2J"),
        {"role": "assistant", "content": HOSTILE, "reasoning_content": HOSTILE, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "x" * 3000},
    ]
    for reward, session in enumerate(group.sessions):
        fake.replies.append(HOSTILE)
        await session.chat(history)
        await session.finish(**{"reward": reward, "components": {HOSTILE: 1}} if reward else {"error": HOSTILE})
    await cut(router, name, 1, queue=name)
    ok(await router.http.put(f"/evals/{quote(name, safe='')}", json={"step": 0, "groups": 1}))
    await played(router, [1], eval=name)

    async def shows(*selectors):
        for selector in selectors:
            await expect(page.locator(selector).first).to_contain_text(HOSTILE)
        assert await page.locator("main :is(img, script, a:not([href^='#/']))").count() == 0
        assert await page.evaluate("[window.hit, document.documentElement.scrollWidth]") == [None, 400]

    await page.set_viewport_size({"width": 400, "height": 800})
    await visit(page, router)
    await card(page, "Any metric").locator(".plot").press("End")
    await shows(".queue", ".failures", ".evals table", ".evals .legend", "#tooltip")
    await page.evaluate("hash => location.hash = hash", f"#/sessions?queue={quote(name, safe='')}")
    await shows(".filters", "tbody .error", "tbody .narrow")
    await page.locator("tbody a").last.click()
    await page.get_by_text("ID, settings and metadata").click()
    await shows(".finding", ".facts", ".preview", ".reasoning", ".call", ".message.sampled")
    await expect(page.locator("details pre")).to_contain_text(json.dumps(HOSTILE))
    await expect(page.locator(".message").first).to_contain_text("‹U+202E›‹U+200F›back␛[2J")
    await page.get_by_role("link", name="Logprob").click()
    await shows(".tokens")


async def test_the_browser_refuses_to_parse_text_as_html(page, router):
    await visit(page, router)
    attempt = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.name } }"
    async with page.expect_console_message(lambda line: "TrustedHTML" in line.text) as report:
        assert await page.evaluate(attempt) == "TypeError"
    page.faults.remove((await report.value).text)


async def test_the_theme_follows_the_system_until_it_is_chosen(page, router):
    await visit(page, router)
    [light] = await colours(page.locator("body"))
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).not_to_have_css("background-color", light)
    await page.get_by_role("button", name="Light theme").click()
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", light)


async def test_a_large_run_is_shown_whole_with_few_elements(page, router, fake):
    await large.wide_session(router, 1000)
    await large.long_session(router, fake, 100_000)
    await large.many_batches(router, 5000)
    await large.many_sessions(router, 100_000)
    await visit(page, router)
    await card(page, "Reward").locator(".plot").press("End")
    await expect(page.locator("#tooltip")).to_contain_text("5,000")
    assert await page.locator("main *").count() < 1000
    await page.goto(f"{router.url}/ui/#/sessions?order=lowest&min_reward=0.998")
    await expect(page.locator("tbody b")).to_have_text(["0.998"] * 50)
    await page.goto(f"{router.url}/ui/#/sessions/1")
    await page.get_by_role("tree").press("End")
    await expect(page.get_by_role("heading", name="Sample 1,000 of 1,000")).to_be_visible()
    await page.goto(f"{router.url}/ui/#/sessions/2?show=logprob")
    await page.locator(".tokens").press("End")
    await expect(page.locator("#tooltip")).to_contain_text(re.compile(r'"<\|im_end\|>"ID 2 at 100,0\d\d'))
    await expect(page.locator("#tooltip .mask .drawn")).to_be_visible()
    await expect(page.locator(".marked")).to_be_in_viewport()
    assert await page.locator(".tokens span").count() < 8000
