"""The page in headless Chromium. Screenshots are left in pytest's temporary folder."""

import asyncio
import base64
import json
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.demo import lessons
from serve_app.gemma.vocabulary import Vocabulary
from tests.support.images import encoded, noise
from tests.support.scripts import Q, ScriptedBackend, calling
from tests.support.serving import eventually, serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def visit(browser):
    contexts = []
    problems = []

    def open_page(server, width=1100, height=720, **options):
        size = {"width": width, "height": height}
        permissions = ["clipboard-read", "clipboard-write"]
        contexts.append(browser.new_context(viewport=size, permissions=permissions, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda request: request.url.startswith((server.url, "data:")) or problems.append(request.url)
        )
        page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture
def scripted(tmp_path):
    with serving(
        DEMO_MODEL, ScriptedBackend(Vocabulary.of(Checkpoint(DEMO_MODEL))), tmp_path, api_keys="key"
    ) as server:
        yield server


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_the_canvas_can_be_replayed_by_keyboard(visit, demo, tmp_path):
    page = visit(demo)
    page.get_by_label("Seed").fill("1")
    page.get_by_role("button", name="What is the weather in Lisbon?").press("Enter")
    expect(page.locator(".calls")).to_contain_text('get_weather({"city": "Lisbon"})')
    expect(page.get_by_placeholder("The tool's result")).to_be_focused()
    page.keyboard.type("sunny, 18 C")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".answer").last).to_have_text("The forecast says: sunny, 18 C")
    expect(page.locator(".stats").last).to_contain_text("prompt tokens cached")

    page.get_by_label("Think first").check()
    say(page, "How do you write?")
    expect(page.locator(".stats").last).to_contain_text("tokens/s")
    reply = page.locator(".reply").last
    expect(reply.locator(".answer")).to_have_text(lessons.STORY)
    expect(reply.locator(".reasoning .text")).to_be_hidden()
    reply.get_by_role("combobox").select_option("0")
    reply.get_by_role("slider").press("Home")
    expect(reply.locator(".step")).to_have_text("Step 1")
    expect(reply.locator(".canvas span")).to_have_count(32)
    page.screenshot(path=tmp_path / "desktop.png")


def test_a_phone_in_the_dark(visit, demo, tmp_path):
    page = visit(demo, 360, 700, color_scheme="dark")
    page.get_by_role("button", name="Who are you?").click()
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    assert page.evaluate("[...document.querySelectorAll('body *')].every(e => e.getBoundingClientRect().right <= 360)")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(23, 25, 27)"
    page.screenshot(path=tmp_path / "phone.png")


def test_stop_schema_and_curl(visit, demo, demo_engine):
    page = visit(demo)
    page.get_by_label("Step limit").fill("256")
    page.get_by_label("Stop at entropy").fill("0")
    say(page, "Tell me a story")
    expect(page.locator(".painting .canvas")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".stats")).to_have_text("Stopped.")
    eventually(lambda: not demo_engine.core.busy)

    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Step limit").fill("2")
    page.get_by_label("Answer's JSON schema").fill("{")
    say(page, "It's")
    expect(page.get_by_role("alert")).to_contain_text("The schema is not valid JSON")
    expect(page.get_by_label("Message")).to_have_value("It's")
    page.get_by_label("Answer's JSON schema").fill('{"const": 7}')
    say(page, "It's")
    expect(page.locator(".stats")).to_contain_text("repair")
    expect(page.locator(".answer")).to_have_text("7")
    page.get_by_role("button", name="Copy as curl").click()
    command = page.evaluate("navigator.clipboard.readText()")
    output = subprocess.run(command + " -s --noproxy '*'", shell=True, capture_output=True, check=True).stdout
    assert json.loads(output)["choices"][0]["message"]["content"].strip() == "7"


def test_output_is_never_markup_and_keys_and_images_are_sent(visit, scripted):
    attack = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
    scripted.model.say(f"<|channel>thought\n{attack}<channel|>{attack}" + calling("f", f"a:{Q}{attack}{Q}"))
    page = visit(scripted)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("key")
    page.get_by_label("Think first").check()
    page.get_by_label("Tools").fill('[{"name": "f"}]')
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": encoded(noise(1))})
    expect(page.get_by_label("Remove this image")).to_be_visible()
    say(page, attack)
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    expect(page.locator(".answer")).to_have_text(attack)
    assert page.locator("#log script, .reply img").count() == 0
    assert page.evaluate("window.ran") is None
    assert len(scripted.model.jobs[0].images) == 1


def test_causal_decoding_shows_the_drafts_that_it_kept(visit, demo, tmp_path):
    page = visit(demo)
    page.get_by_label("Temperature").fill("0")
    page.get_by_role("button", name=lessons.PROFILE_PROMPT).click()
    expect(page.locator(".stats")).to_contain_text("drafted tokens kept")
    shown = page.locator(".passes .canvas :is(.kept, .written)").all_text_contents()
    assert "".join(shown).replace("·", "") == lessons.PROFILE
    expect(page.locator(".stats")).to_contain_text(f"· {page.locator('.canvas .kept').count()} of ")
    expect(page.locator(".painting")).to_be_hidden()
    page.screenshot(path=tmp_path / "causal.png")
    page.get_by_label("Decoding").select_option("diffusion")
    say(page, "Hello")
    expect(page.locator(".painting").last).to_be_visible()


@pytest.fixture
def plain(tmp_path):
    """Scripted too, but without keys, and with an adapter that exists only by name."""
    backend = ScriptedBackend(Vocabulary.of(Checkpoint(DEMO_MODEL)), block_size=256)
    with serving(DEMO_MODEL, backend, tmp_path, adapters={"poet": str(tmp_path)}) as server:
        yield server


def test_only_a_browser_gets_the_page_at_the_root(scripted):
    page = scripted.http.get("/", headers={"accept": "text/html,*/*;q=0.8"})
    assert "<title>Easel" in page.text
    assert page.headers["vary"] == "accept"
    assert scripted.http.get("/").status_code == 401
    assert scripted.http.get("/", headers={"x-api-key": "key"}).json()["name"] == "easel"


def test_it_says_what_the_server_is_doing_and_recovers_by_itself(visit, plain):
    plain.health = "unavailable"
    page = visit(plain)
    expect(page.get_by_role("status")).to_contain_text("The model is loading")
    page.context.set_offline(True)
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("Once it is back, try again")
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    plain.health = "ok"
    page.context.set_offline(False)
    expect(page.locator("#status")).to_be_hidden()
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer")).to_have_text("Fine.")


def test_a_double_click_sends_once_and_the_end_of_a_reply_takes_no_focus(visit, plain):
    plain.model.say([go_on := asyncio.Event(), "Done.<turn|>"], [asyncio.Event()])
    page = visit(plain)
    page.get_by_label("Message").fill("First")
    page.get_by_role("button", name="Send").dblclick()
    page.get_by_label("API key").press_sequentially("se")
    plain.loop.call_soon_threadsafe(go_on.set)
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    page.keyboard.type("same")
    expect(page.get_by_label("API key")).to_have_value("sesame")

    say(page, "Unanswered")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value("Unanswered")
    eventually(lambda: plain.model.open_jobs == 0)
    plain.model._scripts.clear()  # if the stop came before the job did
    say(page, "Second")
    expect(page.locator(".answer")).to_have_text(["Done.", "Fine."])
    assert re.findall(r"<\|turn>\w+\n(.*?)<turn", plain.model.prompt) == ["First", "Done.", "Second"]


def test_a_suggestion_leaves_the_draft_and_the_tools(visit, plain):
    page = visit(plain)
    page.get_by_label("Message").fill("My draft")
    page.get_by_label("Tools").fill('[{"name": "mine"}]')
    page.get_by_role("button", name="What is the weather in Lisbon?").click()
    expect(page.locator(".answer")).to_have_text("Fine.")
    expect(page.get_by_label("Message")).to_have_value("My draft")
    expect(page.get_by_label("Tools")).to_have_value('[{"name": "mine"}]')
    assert re.findall(r"declaration:(\w+)", plain.model.prompt) == ["mine", "get_weather"]


@pytest.mark.parametrize("size", [(1100, 600), (360, 700)])
def test_a_whole_block_leaves_the_answer_in_sight(visit, plain, size):
    plain.model.say("The answer." + " " * 600 + "<turn|>")
    page = visit(plain, *size)
    say(page, "Hello")
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    page.get_by_role("combobox", name="Block").select_option("0")
    expect(page.locator(".painting .canvas span")).to_have_count(256)
    page.evaluate("document.querySelectorAll('.canvas span').forEach(each => each.textContent = ' token')")
    page.evaluate("scroller.scrollTop = scroller.scrollHeight")
    expect(page.locator(".answer")).to_be_in_viewport(ratio=1)


def test_a_reload_keeps_the_conversation_the_settings_and_the_adapter(visit, plain):
    plain.model.say("Looking." + calling("f"))
    page = visit(plain)
    page.get_by_label("Model").select_option("poet")
    page.get_by_label("Tools").fill('[{"name": "f"}]')
    page.get_by_label("Seed").fill("7")
    paste = """data => {
        const clipboardData = new DataTransfer();
        const bytes = Uint8Array.from(atob(data), c => c.charCodeAt());
        clipboardData.items.add(new File([bytes], "a.png", {type: "image/png"}));
        document.activeElement.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
    }"""
    page.get_by_label("Message").focus()
    page.evaluate(paste, base64.b64encode(encoded(noise(1))).decode())
    expect(page.get_by_label("Remove this image")).to_be_visible()
    say(page, "What is this?")
    expect(page.get_by_placeholder("The tool's result")).to_be_focused()
    page.get_by_label("Message").fill("A draft")
    page.reload()
    expect(page.locator(".question img")).to_be_visible()
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    page.get_by_placeholder("The tool's result").fill("a gull")
    page.get_by_role("button", name="Send results").click()
    expect(page.locator(".answer")).to_have_text(["Looking.", "Fine."])
    job = plain.model.jobs[-1]
    assert job.adapter == "poet"
    assert job.sampling.seed == 7
    assert len(job.images) == 1
    assert "a gull" in plain.model.prompt
    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Model").select_option("easel-demo")
    page.reload()
    say(page, "Afresh")
    expect(page.locator(".answer")).to_have_text(["Fine."])
    assert plain.model.jobs[-1].adapter is None


MARKDOWN = """# Plan
Use **bold**, *slant*, `a<b`, snake_case_name and 2 * 3 * 4.

1. First
   - inner
2. [docs](https://docs.example/a) and [bad](javascript:alert(1)) and ![pic](https://docs.example/p.png)

> Quoted

| A | B |
|---|---|
| 1 | <b>2</b> |

```python
if a:
    print("**x**")
```"""


def test_markdown_is_shown_and_its_code_can_be_copied(visit, plain, tmp_path):
    plain.model.say(f"{MARKDOWN}<turn|>")
    plain.model.block_size = 9
    page = visit(plain)
    say(page, "Hello")
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    shown = {"h2": ["Plan"], "strong": ["bold"], "em": ["slant"], "p code": ["a<b"], "ol > li > ul": ["inner"]}
    shown |= {"a": ["docs", "pic"], "blockquote": ["Quoted"], "td": ["1", "<b>2</b>"], "img, b": []}
    assert {part: page.locator(".answer").locator(part).all_text_contents() for part in shown} == shown
    page.get_by_role("button", name="Copy", exact=True).click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == 'if a:\n    print("**x**")'
    page.screenshot(path=tmp_path / "markdown.png")


def test_what_only_looks_like_markdown_stays_as_it_was_written(visit, plain):
    texts = ["x = 2**3 + (a)**2 + 4**2", r"\[ a \] in \\srv\share", r'{"a": "*b* \\_c_"}', "__init__ and a*b*c"]
    plain.model.say(*(f"{text}<turn|>" for text in texts))
    page = visit(plain)
    for count, text in enumerate(texts, 1):
        say(page, "Go on")
        expect(page.locator(".stats", has_text="tokens/s")).to_have_count(count)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        assert page.locator(".answer").last.text_content() == text
    page.get_by_role("button", name="Copy reply").first.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == texts[0]


def test_a_large_request_can_be_copied_as_curl(visit, plain):
    page = visit(plain)
    page.get_by_label("Message").fill(" " * 140_000 + "It's 100%s")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    subprocess.run(["bash"], input=f"{command} -sf --noproxy '*'", text=True, capture_output=True, check=True)
    assert "It's 100%s" in plain.model.prompt
