"""The page, in Chromium, served by the real server."""

import json
import shutil
import threading
import time
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from outsize.inference.executor import LayerMajorExecutor
from outsize.serve.page.markdown import render_markdown
from outsize.utils.units import GiB, MiB, format_size

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
MARKUP = '<img src="x"><b>bold</b> & more'
STATUS = {
    "model": "tiny",
    "has_chat_template": True,
    "context_tokens": 2048,
    "tiers": [{"name": "RAM", "used_bytes": 256 * MiB, "budget_bytes": GiB}],
    "kv": {"used": 1, "total": 10},
    "running": 1,
    "batch": 4,
    "waiting": 0,
    "queue": 0,
    "tokens_per_second": 7.54,
    "bytes_read_per_second": 0,
    "request": None,
}
CODE = 'def f():\n    return "<b>" + ' + " + ".join(["a_long_name"] * 12) + "\n"
MARKDOWN = f"""## Title
Some **bold** text, `code` and a [link](https://example.com).

```python
{CODE}```

| River | km |
|---|--:|
| Nile | 6,650 |
"""


@pytest.fixture(scope="module")
def browser():
    assert CHROMIUM, "These tests need Chromium or Chrome on the PATH."
    flags = ["--disable-gpu", "--disable-quic"]
    with sync_playwright() as playwright:
        expect.set_options(timeout=20_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def context(browser, server):
    context = browser.new_context(
        base_url=server.url, permissions=["clipboard-read", "clipboard-write"]
    )
    context.clock.install()
    context.add_init_script(f"sessionStorage['outsize.v1.tab.key'] ??= {server.key!r}")
    return context


@pytest.fixture(scope="module")
def tab(context):
    page = context.new_page()
    page.on("dialog", lambda dialog: dialog.accept())
    return page


@pytest.fixture
def page(tab):
    """One tab serves all the tests, since a new one starts a process."""
    yield tab
    assert not tab.page_errors()
    tab.goto("/page.css")
    tab.unroute_all(behavior="ignoreErrors")
    tab.evaluate("localStorage.clear(), sessionStorage.clear()")


@pytest.fixture
def gate():
    """Holds the engine inside a forward step while it is clear, and slows it down otherwise."""
    gate = threading.Event()
    run = LayerMajorExecutor.run

    def gated(*arguments):
        gate.wait()
        time.sleep(0.05)
        return run(*arguments)

    with mock.patch.object(LayerMajorExecutor, "run", gated):
        yield gate
        gate.set()


def send(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    enter(page, text)


def enter(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def adjust_requests(page, **fields):
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | fields),
    )


def wait_for_answer(page):
    expect(page.get_by_role("log")).to_have_attribute("aria-busy", "false")


def press(page, name):
    page.get_by_role("button", name=name).press("Enter")


def reply(page, path, **response):
    """Answers `path` in the server's place.

    Returns the list that its requests' bodies are added to.
    """
    bodies = []

    def handle(route):
        bodies.append(route.request.post_data_json)
        route.fulfill(**response)

    page.route(f"**/{path}*", handle)
    return bodies


def stream(*events, end="data: [DONE]\n\n"):
    return ": keep-alive\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def clipboard(page):
    expect(page.get_by_text("Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def poll(page):
    page.clock.run_for(1000)


def test_the_chat_and_the_bars_agree_with_the_api(page, server):
    urls, complaints = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    limit = {"max_tokens": 32}  # a random model talks until its context is full
    adjust_requests(page, **limit)
    page.goto("/")
    send(page, question := "Why is the sky blue?")
    body = {"messages": [{"role": "user", "content": question}]} | limit
    chat, status = server.http.post("/v1/chat/completions", json=body).json(), server.status()

    wait_for_answer(page)
    press(page, "Copy the answer")
    assert clipboard(page) == chat["choices"][0]["message"]["content"] != ""
    expect(page.locator("#model")).to_have_text(status["model"])
    for tier in status["tiers"]:
        expect(page.get_by_role("meter", name=tier["name"])).to_contain_text(
            f"of {format_size(tier['budget_bytes'])}"
        )
    assert all(url.startswith(f"{server.url}/") for url in urls)
    assert not complaints


def test_the_page_follows_the_server_from_loading_until_it_is_gone(page):
    state, ram = page.get_by_role("status"), page.get_by_role("meter", name="RAM", exact=True)
    reply(
        page,
        "health",
        status=503,
        json={"status": "loading", "phase": "Downloading", "progress": 0.4},
    )
    page.goto("/")
    expect(state).to_have_text("Downloading 40%")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    expect(page.locator("progress")).to_have_attribute("value", "0.4")
    enter(page, "Too early")
    expect(page.get_by_role("alert")).to_contain_text("not ready")

    reply(page, "status", json=STATUS)
    page.unroute("**/health*")
    poll(page)
    expect(page.get_by_role("meter")).to_have_text(
        ["RAM 256 MiB of 1.00 GiB", "KV cache 10%", "Running 1 of 4", "Waiting 0 of 0"]
    )
    expect(ram.locator(".fill")).to_have_attribute("style", "width: 25%;")
    expect(page.locator("#speed")).to_have_text("7.5")
    expect(page.get_by_role("alert")).to_be_empty()
    expect(page.get_by_label("Message")).to_have_value("Too early")

    reply(
        page,
        "status",
        json=STATUS
        | {
            "tiers": [{"name": "RAM", "used_bytes": 768 * MiB, "budget_bytes": GiB}],
            "bytes_read_per_second": 1.5 * GiB,
        },
    )
    poll(page)
    expect(ram.locator(".fill")).to_have_attribute("style", "width: 75%;")
    expect(page.get_by_text("Reading 1.50 GiB/s from disk")).to_be_visible()

    for status, label in [("draining", "Shutting down"), ("failed", "Server has failed")]:
        reply(page, "health", status=503, json={"status": status})
        poll(page)
        expect(state).to_have_text(label)
        expect(ram).to_be_visible(visible=status == "draining")

    page.route("**/health", lambda route: route.abort())
    poll(page)
    expect(state).to_have_text("Server is gone")
    expect(ram).to_be_hidden()


def test_markup_stays_text_and_reasoning_stays_apart(page):
    reply(page, "status", json=STATUS | {"model": MARKUP})
    events = stream(delta(reasoning_content=MARKUP), delta(content=MARKUP), delta("length"))
    bodies = reply(page, "v1/chat/completions", body=events)
    page.goto("/")
    send(page, MARKUP)
    expect(page.locator("#model, .prompt, .reasoning, .rendered")).to_have_text([MARKUP] * 4)
    expect(page.locator(".reasoning")).to_be_hidden()
    expect(page.get_by_text("Reasoning", exact=True)).to_be_visible()
    expect(page.locator(".note")).to_contain_text("length limit")
    assert page.locator("img, b").count() == 0

    send(page, "More")
    expect(page.locator(".answer")).to_have_text([MARKUP] * 2)
    press(page, "New chat")
    send(page, "Anew")
    expect(page.locator(".answer")).to_have_text([MARKUP])
    assert [[message["content"] for message in body["messages"]] for body in bodies] == [
        [MARKUP],
        [MARKUP, MARKUP, "More"],
        ["Anew"],
    ]


def test_errors_and_stopping_lose_no_text(page):
    page.goto("/")
    for response, message in [
        ({"status": 400, "json": {"error": {"message": MARKUP}}}, MARKUP),
        (
            {"status": 400, "json": {"error": {"message": "n: it is odd.", "param": "n"}}},
            "It is odd.",
        ),
        ({"status": 429, "body": "from a proxy"}, "The queue is full"),
        ({"body": stream({"error": {"message": "The disk failed."}})}, "The disk failed."),
    ]:
        reply(page, "v1/chat/completions", **response)
        send(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.get_by_label("Message")).to_have_value("Hello")
        expect(page.get_by_role("article")).to_have_count(0)

    page.unroute_all()
    send(page, "x" * 600_000)
    expect(page.get_by_role("alert")).to_have_text(
        "The message is too long for this model. Shorten it."
    )

    held = []
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    send(page, "Slow")
    page.get_by_label("Message").fill("Next")
    with page.expect_event(
        "requestfailed", lambda request: request.post_data and "Slow" in request.post_data
    ):
        press(page, "Stop")
    expect(page.get_by_label("Message")).to_have_value("Slow\nNext")
    expect(page.get_by_role("alert")).to_be_empty()
    for route in held:
        route.abort()


def test_a_model_without_a_chat_template_continues_the_text(page):
    reply(page, "status", json=STATUS | {"has_chat_template": False})
    bodies = reply(page, "v1/completions", body=stream({"choices": [{"text": " upon"}]}))
    page.goto("/")
    for count, text in enumerate(["Once", " a time", ""], 1):
        send(page, text)
        expect(page.locator(".answer")).to_have_text([" upon"] * count)
    prompts = ["Once", "Once upon a time", "Once upon a time upon"]
    assert [(body["prompt"], body["max_tokens"]) for body in bodies] == [
        (prompt, 256) for prompt in prompts
    ]


def test_a_lost_server_is_said_to_be_gone_and_then_back(page):
    page.goto("/")
    expect(page.get_by_role("status")).to_have_text("Ready")

    def die(route):
        page.route("**/health", lambda route: route.abort())
        route.fulfill(body=stream(delta(content="Half"), end=""))

    page.route("**/completions", die)
    send(page, "Hello")
    expect(page.get_by_text("This page keeps trying")).to_be_visible()
    expect(page.locator(".prompt, .answer")).to_have_text(["Hello", "Half"])
    expect(page.locator(".note")).to_contain_text("connection to the server was lost")
    page.unroute("**/health")
    poll(page)
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(page.get_by_role("alert")).to_have_text("The server answers again.")
    expect(page.locator("#connection")).to_be_empty()


def test_chats_and_drafts_outlast_the_page_and_nothing_is_erased_for_good(page):
    bodies = reply(page, "v1/chat/completions", body=stream(delta(content="**Yes**")))
    page.goto("/")
    send(page, "First")
    wait_for_answer(page)
    page.get_by_label("Message").fill("Second")

    def assert_all_is_there():
        expect(page.locator(".prompt, .rendered strong")).to_have_text(["First", "Yes"])
        expect(page.get_by_label("Message")).to_have_value("Second")

    page.reload()
    assert_all_is_there()
    page.goto("/health")
    page.go_back()
    assert_all_is_there()

    press(page, "New chat")
    expect(page.get_by_role("article")).to_have_count(0)
    press(page, "Chats")
    press(page, "First")
    assert_all_is_there()
    press(page, "Chats")
    press(page, "Delete")
    expect(page.get_by_role("article")).to_have_count(0)
    press(page, "Undo")
    page.reload()
    assert_all_is_there()

    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".rendered strong")).to_have_count(2)
    assert [message["content"] for message in bodies[1]["messages"]] == [
        "First",
        "**Yes**",
        "Second",
    ]


def test_the_key_is_asked_for_on_the_page(page, server):
    page.goto("/page.css")
    page.evaluate("sessionStorage['outsize.v1.tab.key'] = ''")
    with page.expect_response("**/status*") as refusal:
        page.goto("/")
    assert "Basic" not in refusal.value.headers["www-authenticate"]
    expect(page.get_by_role("status")).to_have_text("Key needed")
    page.get_by_label("Message").fill("Kept")
    for key, label in [("wröng 空", "Wrong key"), (server.key, "Ready")]:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text(label)
    page.reload()
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(page.get_by_label("Message")).to_have_value("Kept")


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_a_full_context_forgets_old_turns_and_says_so(page, counts_tokens):
    """The context holds 2,048 tokens, and each letter is one."""
    adjust_requests(page, max_tokens=2, stream_options={"include_usage": counts_tokens})
    page.goto("/")
    for count, letter in enumerate("abc", 1):
        send(page, letter * 800)
        expect(page.get_by_role("article")).to_have_count(count)
        wait_for_answer(page)
    expect(page.locator(".note")).to_have_text(["The answer reached the length limit."] * 3)
    expect(page.locator(".forgotten:visible")).to_have_count(1)
    expect(page.get_by_role("alert")).to_be_empty()


def test_markdown_is_rendered_and_code_can_be_copied(page):
    reply(page, "v1/chat/completions", body=stream(delta(content=MARKDOWN)))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto("/")
    send(page, "Show me")
    expect(page.locator(".rendered :is(h2, strong, a, th)")).to_have_text(
        ["Title", "bold", "link", "River", "km"]
    )
    expect(page.locator("td").last).to_have_attribute("align", "right")
    expect(page.locator("pre code")).to_have_css("font-family", "ui-monospace, monospace")
    assert page.locator("pre").evaluate("pre => pre.scrollWidth > pre.clientWidth")
    assert page.locator("#scroller").evaluate("log => log.scrollWidth == log.clientWidth")
    press(page, "Copy the code")
    assert clipboard(page) == CODE
    page.set_viewport_size({"width": 1280, "height": 720})


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<script>a</script>", "<p>&lt;script&gt;a&lt;/script&gt;</p>\n"),
        ("[a](javascript:b)", "<p>[a](javascript:b)</p>\n"),
        (
            "![a](http://b)",
            '<p>!<a href="http://b" target="_blank" rel="noopener noreferrer">a</a></p>\n',
        ),
        ('```"><b>\n<i>\n```', "<pre><code>&lt;i&gt;\n</code></pre>\n"),
        pytest.param("*a* " * 5000, None, id="many marks"),
        pytest.param("|a" * 200 + "\n" + "|-" * 200 + "\na" * 200, None, id="many cells"),
    ],
)
def test_markdown_can_neither_run_nor_load_nor_swell(text, html):
    assert render_markdown(text) == html


def test_a_wait_is_explained_and_double_clicks_do_no_harm(page, server, gate):
    page.goto("/")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill("Slow")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".note")).to_have_text("The model is reading the prompt: 0% of 6 tokens.")
    expect(page.get_by_role("meter", name="Running")).to_contain_text("1 of")

    enter(page, "Half typed")
    expect(page.get_by_role("alert")).to_contain_text("still answering")
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.get_by_label("Message")).to_have_value("Slow\nHalf typed")
    expect(page.get_by_role("article")).to_have_count(0)

    # The first request still holds the engine.
    send(page, "Next")
    expect(page.locator(".note")).to_contain_text("Waiting for its turn")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Next")


def test_six_answering_tabs_do_not_take_the_server_for_gone(page, context, gate):
    adjust_requests(page, ignore_eos=True)
    page.goto("/")
    gate.set()
    send(page, "Go on")
    expect(page.locator(".answer")).not_to_be_empty()
    # These take the other five connections, as five more tabs would.
    page.evaluate("""async () => {
        const { streamEvents } = await import("/modules/server.js");
        const open = () => streamEvents("v1/completions", { prompt: "a" }, "other").next();
        await Promise.all([1, 2, 3, 4, 5].map(open));
    }""")
    with page.expect_event("requestfailed", lambda request: "completions" not in request.url):
        for _ in range(12):
            poll(page)
    assert page.get_by_role("status").text_content() == "Ready"
