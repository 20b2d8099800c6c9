"""The page in headless Chromium. Screenshots are left in pytest's temporary folder."""

import asyncio
import base64
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.demo import lessons
from serve_app.errors import GenerationFailed
from serve_app.gemma.vocabulary import Vocabulary
from tests.support.images import encoded, noise
from tests.support.scripts import Q, ScriptedBackend, calling
from tests.support.serving import eventually, serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = (360, 700)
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
        context = contexts[-1]
        context.on("weberror", lambda thrown: problems.append(thrown.error))
        context.on(
            "request", lambda request: request.url.startswith((server.url, "data:")) or problems.append(request.url)
        )
        page = context.new_page()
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


def ask(page, text):
    """Says it, and waits for the whole reply."""
    finished = page.locator(".stats", has_text="tokens/s")
    count = finished.count()
    say(page, text)
    expect(finished).to_have_count(count + 1)
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()


def attach_image(page):
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": encoded(noise(1))})
    expect(page.get_by_label("Remove this image")).to_be_visible()


def wait_for_rendering(page):
    expect(page.locator(".unrendered")).to_have_count(0)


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
    page = visit(demo, *PHONE, color_scheme="dark")
    page.get_by_role("button", name="Who are you?").click()
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    unscrolled = page.locator("body *:not(#suggestions *)")
    assert unscrolled.evaluate_all("all => all.every(each => each.getBoundingClientRect().right <= 360)")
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
    attach_image(page)
    ask(page, attack)
    wait_for_rendering(page)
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
    page.locator(".canvas .kept").first.click()
    expect(page.locator(".passes .readout")).to_contain_text("and kept")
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


@pytest.mark.parametrize("size", [(1100, 600), PHONE])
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
    ask(page, "Hello")
    wait_for_rendering(page)
    shown = {"h2": ["Plan"], "strong": ["bold"], "em": ["slant"], "p code": ["a<b"], "ol ul li": ["inner"]}
    shown |= {"a": ["docs", "pic"], "blockquote p": ["Quoted"], "td": ["1", "<b>2</b>"], "img, b": []}
    assert {part: page.locator(".answer").locator(part).all_text_contents() for part in shown} == shown
    page.get_by_role("button", name="Copy", exact=True).click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == 'if a:\n    print("**x**")'
    page.screenshot(path=tmp_path / "markdown.png")


def test_what_only_looks_like_markdown_stays_as_it_was_written(visit, plain):
    texts = ["x = 2**3 + (a)**2 + 4**2", r"\[ a \] in \\srv\share", r'{"a": "*b* \\_c_"}', "__init__ and a*b*c"]
    plain.model.say(*(f"{text}<turn|>" for text in texts))
    page = visit(plain)
    for text in texts:
        ask(page, "Go on")
        wait_for_rendering(page)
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


def new_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def duplicate_tab(page):
    """It inherits sessionStorage, as with the browser's own Duplicate."""
    with page.expect_popup() as opened:
        page.evaluate("void window.open(location.href)")
    return opened.value


@pytest.mark.parametrize("open_tab", [new_tab, duplicate_tab])
def test_each_tab_keeps_its_own_conversation_draft_and_settings(visit, plain, open_tab):
    first = visit(plain)
    ask(first, "Shared")
    second = open_tab(first)
    expect(second.locator(".question")).to_have_text(["Shared"])
    ask(first, "In the first")
    first.get_by_label("Message").fill("A draft")
    second.get_by_label("Seed").fill("7")
    ask(second, "In the second")
    first.reload()
    second.reload()
    expect(first.locator(".question")).to_have_text(["Shared", "In the first"])
    expect(second.locator(".question")).to_have_text(["Shared", "In the second"])
    expect(first.get_by_label("Message")).to_have_value("A draft")
    expect(first.get_by_label("Seed")).to_have_value("")


def test_what_release_0_1_saved_still_opens(visit, plain):
    sample = json.loads((Path(__file__).parents[1] / "cases" / "playground-v1.json").read_text())
    page = visit(plain)
    page.goto(f"{plain.url}/health")
    store = """async ({ localStorage: items, latest }) => {
        sessionStorage.clear();
        localStorage.clear();
        Object.assign(localStorage, items);
        const opening = indexedDB.open("easel /");
        opening.onupgradeneeded = () => opening.result.createObjectStore("conversations");
        await new Promise((resolve) => (opening.onsuccess = resolve));
        const transaction = opening.result.transaction("conversations", "readwrite");
        transaction.objectStore("conversations").put(latest, "latest");
        await new Promise((resolve) => (transaction.oncomplete = resolve));
    }"""
    page.evaluate(store, sample)
    page.goto(plain.url)
    expect(page.locator(".question img")).to_be_visible()
    expect(page.locator(".answer strong")).to_have_text("gull")
    expect(page.get_by_placeholder("The tool's result")).to_have_value("a gull")
    expect(page.get_by_label("Seed")).to_have_value("7")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    ask(page, "Go on")
    page.reload()
    expect(page.locator(".question")).to_have_text(["What is this?", "Go on"])


def test_only_the_latest_tabs_conversations_are_kept(visit, plain):
    page = visit(plain)
    ask(page, "Oldest")
    page.goto(f"{plain.url}/health")  # so that it saves no more
    page.evaluate("""() => {
        const newer = Array.from({ length: 19 }, (_, at) => `tab ${at}`);
        const name = "easel / conversations";
        localStorage[name] = JSON.stringify([...newer, ...JSON.parse(localStorage[name])]);
    }""")
    tab = page.context.new_page()
    tab.goto(plain.url)
    ask(tab, "Newest")
    first_questions = """async () => {
        const resultOf = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
        const database = await resultOf(indexedDB.open("easel /"));
        const all = await resultOf(database.transaction("conversations").objectStore("conversations").getAll());
        return all.map((each) => each.messages[0].content);
    }"""
    assert page.evaluate(first_questions) == ["Newest"]


def test_a_reload_before_the_reply_gives_the_question_back(visit, plain):
    plain.model.say([asyncio.Event()])
    page = visit(plain)
    attach_image(page)
    say(page, "What is this?")
    eventually(lambda: plain.model.jobs)
    page.reload()
    expect(page.get_by_label("Remove this image")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("What is this?")


def test_a_reload_during_a_reply_keeps_the_question_what_was_written_and_the_draft(visit, plain):
    plain.model.say(["Half of it. ", asyncio.Event()])
    page = visit(plain)
    say(page, "Asked")
    expect(page.locator(".answer")).to_contain_text("Half of")
    page.get_by_label("Message").fill("A draft")
    page.reload()
    expect(page.locator(".question")).to_have_text(["Asked"])
    expect(page.locator(".answer")).to_contain_text("Half of")
    expect(page.locator(".stats")).to_contain_text("Cut short")
    expect(page.get_by_label("Message")).to_have_value("A draft")


def test_a_reload_keeps_an_attached_image(visit, plain):
    page = visit(plain)
    attach_image(page)
    page.reload()
    expect(page.get_by_label("Remove this image")).to_be_visible()
    ask(page, "What is this?")
    assert len(plain.model.jobs[-1].images) == 1


def test_a_reload_keeps_a_typed_tool_result(visit, plain):
    plain.model.say(calling("f"))
    page = visit(plain)
    page.get_by_label("Tools").fill('[{"name": "f"}]')
    ask(page, "Call it")
    page.get_by_placeholder("The tool's result").fill("a gull")
    page.reload()
    expect(page.get_by_placeholder("The tool's result")).to_have_value("a gull")


def test_stopping_leaves_a_new_draft_alone_and_the_question_can_be_asked_again(visit, plain):
    plain.model.say([asyncio.Event()])
    page = visit(plain)
    say(page, "Old")
    eventually(lambda: plain.model.jobs)
    page.get_by_label("Message").fill("New")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".stats")).to_have_text("Stopped.")
    expect(page.get_by_label("Message")).to_have_value("New")
    page.reload()
    page.get_by_role("button", name="Ask again").click()
    expect(page.locator(".answer")).to_have_text(["Fine."])
    expect(page.locator(".question")).to_have_text(["Old"])
    expect(page.get_by_label("Message")).to_have_value("New")


def test_a_double_click_on_stop_does_not_send_again(visit, plain):
    plain.model.say([asyncio.Event()])
    page = visit(plain)
    say(page, "Once")
    eventually(lambda: plain.model.jobs)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.get_by_label("Message")).to_have_value("Once")
    assert len(plain.model.jobs) == 1


def test_emphasis_links_and_quotations(visit, plain):
    address = "https://wiki.example/Gemma_(model)"
    plain.model.say(f'"**LLM**s are big. **GPU**s are fast, says [a page]({address})."<turn|>')
    page = visit(plain)
    ask(page, "Hello")
    wait_for_rendering(page)
    expect(page.locator(".answer .code")).to_have_count(0)
    expect(page.locator(".answer strong")).to_have_text(["LLM", "GPU"])
    expect(page.get_by_role("link", name="a page")).to_have_attribute("href", address)


def test_text_shows_before_it_is_rendered_and_finished_blocks_stay(visit, plain):
    go_on = asyncio.Event()
    plain.model.say(["**One**\n\nTwo and", go_on, " **three**<turn|>"])
    page = visit(plain)
    say(page, "Hello")
    expect(page.locator(".answer strong")).to_have_text(["One"])
    wait_for_rendering(page)
    first_block = page.locator(".answer p").first.element_handle()
    held = []
    page.route("**/render_markdown", lambda route: held.append(route))
    with page.expect_request("**/render_markdown"):
        plain.loop.call_soon_threadsafe(go_on.set)
    expect(page.locator(".answer p").last).to_have_text("Two and **three**")
    page.unroute("**/render_markdown")  # This lets the held request go on.
    expect(page.locator(".answer strong")).to_have_text(["One", "three"])
    assert first_block.evaluate("block => block.isConnected")


def test_a_saved_reply_is_readable_without_the_key_and_rendered_with_it(visit, scripted):
    scripted.model.say("**Bold**<turn|>")
    page = visit(scripted)
    page.get_by_label("API key").fill("key")
    ask(page, "Hello")
    tab = new_tab(page)
    expect(tab.get_by_role("alert")).to_contain_text("API key")
    expect(tab.locator(".answer")).to_have_text("**Bold**")
    tab.get_by_label("API key").fill("key")
    tab.keyboard.press("Tab")
    expect(tab.locator(".answer strong")).to_have_text("Bold")


def copied_request(page):
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    return json.loads(shlex.split(command)[-1])


def test_curl_takes_the_settings_as_they_are_now(visit, plain):
    page = visit(plain)
    page.get_by_role("button", name="Describe yourself in JSON").click()
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    page.get_by_label("Seed").fill("7")
    request = copied_request(page)
    assert request.get("seed") == 7
    assert request["decoding"] == "causal"
    page.get_by_label("Decoding").select_option("diffusion")
    assert copied_request(page)["decoding"] == "diffusion"


def test_curl_invents_no_message(visit, plain):
    page = visit(plain)
    ask(page, "Asked")
    page.reload()
    expect(page.locator(".answer")).to_have_text("Fine.")
    assert copied_request(page)["messages"] == [{"role": "user", "content": "Asked"}]
    page.get_by_role("button", name="New chat").click()
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("alert")).to_contain_text("Type a message first")


def test_a_phone_shows_the_whole_name_of_the_model(visit, tmp_path):
    name = "diffusiongemma-26B-A4B-it-poet"
    with serving(DEMO_MODEL, None, tmp_path, adapters={name: str(tmp_path)}) as server:
        page = visit(server, *PHONE)
        picker = page.get_by_label("Model")
        picker.select_option(name)
        page.screenshot(path=tmp_path / "picker.png")
        shown = picker.bounding_box()["width"]
        picker.evaluate("picker => Object.assign(picker.style, { width: 'max-content', maxWidth: 'none' })")
        assert shown >= picker.bounding_box()["width"]


def test_a_wide_table_scrolls_on_a_phone_and_keeps_its_words_whole(visit, plain, tmp_path):
    row = "| Quantisation | Throughput | Architecture | Recommendation |\n"
    plain.model.say(f"{row}|---|--:|---|---|\n{row}<turn|>")
    page = visit(plain, *PHONE)
    ask(page, "Compare them")
    wait_for_rendering(page)
    page.screenshot(path=tmp_path / "table.png")
    count_lines = """cells => cells.map((cell) => {
        const range = new Range();
        range.selectNodeContents(cell);
        return range.getClientRects().length;
    })"""
    assert page.locator("td").evaluate_all(count_lines) == [1, 1, 1, 1]
    assert page.evaluate("scroller.scrollWidth === scroller.clientWidth")


def test_confidence_can_be_read_by_touch_and_by_keyboard(visit, plain):
    page = visit(plain, *PHONE, has_touch=True)
    ask(page, "Hello")
    figure = page.locator(".painting")
    expect(figure).to_contain_text("50% sure on average")
    cells = figure.locator(".canvas span")
    cells.first.tap()
    expect(figure).to_contain_text(f"“{cells.first.text_content()}”: 50% sure, accepted")
    page.keyboard.press("ArrowRight")
    expect(figure).to_contain_text(f"“{cells.nth(1).text_content()}”: 50% sure, accepted")


def test_the_question_is_in_sight_before_the_server_answers(visit, plain):
    plain.model.say("A line.\n\n" * 30 + "<turn|>")
    page = visit(plain, *PHONE)
    ask(page, "First")
    wait_for_rendering(page)
    page.route("**/chat/completions", lambda route: None)
    say(page, "Second")
    expect(page.locator(".question").last).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("Waiting for the model")).to_be_in_viewport()


def test_suggestions_stay_after_a_message(visit, plain):
    page = visit(plain)
    ask(page, "Hello")
    suggestion = page.get_by_role("button", name="Who are you?")
    expect(suggestion).to_be_in_viewport()
    suggestion.click()
    expect(page.locator(".answer")).to_have_text(["Fine.", "Fine."])


@pytest.mark.parametrize(
    ("label", "value", "start"),
    [
        ("Step limit", "0", "Step limit: "),
        ("Canvas length", "9999", "Canvas length may be at most"),
        ("Stop at entropy", "101", "Stop at entropy: "),
        ("Token limit", "0", "Token limit: "),
        ("Tools", "[{}]", "Tools (JSON)"),
        ("Answer's JSON schema", "5", "Answer's JSON schema: "),
        ("Answer's JSON schema", "{", "The schema is not valid JSON"),
    ],
)
def test_an_error_names_the_setting_and_goes_when_that_is_changed(visit, plain, label, value, start):
    page = visit(plain)
    page.get_by_label(label).fill(value)
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text(start)
    page.get_by_label("Seed").fill("1")
    expect(page.get_by_role("alert")).to_contain_text(start)
    page.get_by_label(label).fill("")
    expect(page.locator("#notice")).to_be_hidden()


def test_a_message_that_is_too_long_says_what_to_do(visit, plain):
    page = visit(plain)
    say(page, "7" * plain.service.generator.planner.context_length)
    expect(page.get_by_role("alert")).to_contain_text("Shorten the message")
    page.get_by_label("Message").fill("7")
    expect(page.locator("#notice")).to_be_hidden()


def test_an_error_goes_when_the_server_answers_again(visit, plain):
    page = visit(plain)
    expect(page.get_by_label("Model")).to_contain_text("poet")
    page.context.set_offline(True)
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    page.context.set_offline(False)
    expect(page.locator("#notice")).to_be_hidden()


def test_an_error_goes_with_its_conversation(visit, plain):
    plain.model.say(["Half of it. ", GenerationFailed("It broke.")])
    page = visit(plain)
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_have_text("It broke.")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#notice")).to_be_hidden()
