"""The page, in Chromium, served by the real server."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from outsize.utils.units import GiB, MiB, format_size

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
MARKUP = '<img src="x"><b>bold</b> &amp;'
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
}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")


@pytest.fixture(scope="module")
def context(server):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser.new_context(
            base_url=server.url, http_credentials={"username": "any", "password": server.key}
        )
        browser.close()


@pytest.fixture
def page(context):
    with context.new_page() as page:
        crashes = []
        page.on("pageerror", lambda error: crashes.append(error))
        page.clock.install()
        yield page
    assert not crashes


def send(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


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

    page.route(f"**/{path}", handle)
    return bodies


def stream(*events, end="data: [DONE]\n\n"):
    return ": keep-alive\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def poll(page):
    page.clock.run_for(1000)


def test_the_chat_and_the_bars_agree_with_the_api(page, server):
    urls, complaints = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    limit = {"max_tokens": 32}  # a random model talks until its context is full
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | limit),
    )
    page.goto("/")
    send(page, question := "Why is the sky blue?")
    body = {"messages": [{"role": "user", "content": question}]} | limit
    chat, status = server.http.post("/v1/chat/completions", json=body).json(), server.status()

    expect(page.get_by_role("log")).to_have_attribute("aria-busy", "false", timeout=60_000)
    assert page.locator(".answer").text_content() == chat["choices"][0]["message"]["content"] != ""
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

    reply(page, "status", json=STATUS)
    page.unroute("**/health")
    poll(page)
    expect(page.get_by_role("meter")).to_have_text(
        ["RAM 256 MiB of 1.00 GiB", "KV cache 10%", "Running 1 of 4", "Waiting 0 of 0"]
    )
    expect(ram.locator(".fill")).to_have_attribute("style", "width: 25%;")
    expect(page.locator("#speed")).to_have_text("7.5")

    reply(
        page,
        "status",
        json=STATUS | {"tiers": [{"name": "RAM", "used_bytes": 768 * MiB, "budget_bytes": GiB}]},
    )
    poll(page)
    expect(ram.locator(".fill")).to_have_attribute("style", "width: 75%;")

    for status, label in [("draining", "Shutting down"), ("failed", "Server has failed")]:
        reply(page, "health", status=503, json={"status": status})
        poll(page)
        expect(state).to_have_text(label)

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
    expect(page.locator("#model, .prompt, .reasoning, .answer")).to_have_text([MARKUP] * 4)
    expect(page.locator(".reasoning")).to_be_hidden()
    expect(page.get_by_text("Reasoning")).to_be_visible()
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
        ({"status": 429, "body": "from a proxy"}, "The queue is full"),
        ({"body": stream({"error": {"message": "The disk failed."}})}, "The disk failed."),
    ]:
        reply(page, "v1/chat/completions", **response)
        send(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.get_by_label("Message")).to_have_value("Hello")
        expect(page.get_by_role("article")).to_have_count(0)

    reply(page, "v1/chat/completions", body=stream(delta(content="Half"), end=""))
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("connection")
    expect(page.locator(".prompt, .answer")).to_have_text(["Hello", "Half"])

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
    assert bodies == [{"prompt": prompt, "max_tokens": 256, "stream": True} for prompt in prompts]
