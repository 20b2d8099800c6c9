"""What the model is shown of a PDF, and what happens when it cannot be."""

import asyncio
import base64
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from serve_app.generation import attachments, pdfs
from serve_app.generation.pdf_worker import MAX_PAGES
from tests.support.images import data_url
from tests.support.pdfs import PICTURE, encrypted, pdf, text
from tests.support.serving import eventually

REPORT = pdf(text("Tides at C\xf4te") + text("High at nine.", 680), text("A chart") + PICTURE, "")
LATER = [{"role": "assistant", "content": "Seen."}, {"role": "user", "content": "And?"}]
PATHS = ["/chat", "/v1/responses", "/v1/messages"]


def part_for(path, data):
    if path == "/v1/messages":
        source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(data).decode()}
        return {"type": "document", "title": "a.pdf", "source": source}
    file = {"filename": "a.pdf", "file_data": data_url(data, "application/pdf")}
    return {"type": "file", "file": file} if path == "/chat" else {"type": "input_file", **file}


def send(server, messages, path="/chat"):
    return server.post(path, {"input" if "responses" in path else "messages": messages, "max_tokens": 9})


def attach(server, data, path="/chat", later=()):
    return send(server, [{"role": "user", "content": [part_for(path, data)]}, *later], path)


def as_a_tools_result(path, data):
    content = [part_for(path, data)]
    if path == "/v1/responses":
        call = {"type": "function_call", "call_id": "c", "name": "read"}
        return [call, {"type": "function_call_output", "call_id": "c", "output": content}]
    if path == "/v1/messages":
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read"}]}
        return [use, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]}]
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "read"}}]}
    return [call, {"role": "tool", "tool_call_id": "c", "content": content}]


@pytest.fixture
def workers(monkeypatch):
    """The input of each process that was started."""
    started = []
    run = subprocess.run

    def counted(command, **options):
        started.append(options["input"])
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", counted)
    return started


@pytest.mark.parametrize("path", PATHS)
def test_each_pages_text_is_shown_and_an_image_where_it_has_a_picture_or_no_text(server, path):
    attach(server, REPORT, path).raise_for_status()
    prompt = server.model.prompt
    assert (
        "a.pdf\n[Page 1 of 3]\nTides at Côte\nHigh at nine.\n[Page 2 of 3, also shown as an image]\nA chart" in prompt
    )
    assert prompt.index("<image|>") < prompt.index("[Page 3 of 3, also shown as an image]") < prompt.rindex("<image|>")
    chart, blank = (np.frombuffer(each.image.rgb, np.uint8).reshape(-1, 3) for each in server.model.jobs[0].images)
    is_red = (chart[:, 0] > 200) & (chart[:, 1] < 50)
    assert is_red.mean() == pytest.approx(200 * 200 / (612 * 792), rel=0.1)
    assert blank.min() > 250


@pytest.mark.parametrize("path", PATHS)
def test_a_tool_can_return_one(server, path):
    send(server, as_a_tools_result(path, REPORT), path).raise_for_status()
    assert "High at nine." in server.model.prompt.partition("response:read")[2]
    assert len(server.model.jobs[0].images) == 2


@pytest.mark.parametrize(
    ("drawing", "page_entries", "images"),
    [
        ("0 0 1 rg 100 100 40 200 re f", "", 1),
        ("100 100 m 150 300 250 300 300 100 c S", "", 1),
        ("", "/Annots [<< /Subtype /FreeText /Rect [50 50 200 90] /Contents (Signed) >>]", 1),
        ("72 698 m 300 698 l S", "", 0),
        ("1 1 1 rg 30 30 550 730 re f 0 g", "", 0),
        ("", "/Annots [<< /Subtype /Link /Rect [50 50 200 90] >>]", 0),
    ],
    ids=["bar", "curve", "annotation", "underline", "white background", "link"],
)
def test_a_drawing_counts_as_a_picture_and_mere_layout_does_not(server, drawing, page_entries, images):
    attach(server, pdf(f"{drawing} {text('Words')}", page_entries=page_entries))
    assert len(server.model.jobs[0].images) == images


@pytest.mark.parametrize(
    "part",
    [
        {"type": "file", "file": {"file_data": base64.b64encode(b"\xef\xbb\xbf\r\n" + REPORT).decode()}},
        {"type": "file", "file": {"filename": "A.PDF", "file_data": base64.encodebytes(REPORT).decode()}},
        {"type": "file", "file": {"file_data": data_url(REPORT, "application/octet-stream")}},
        {"type": "image_url", "image_url": {"url": data_url(REPORT, "Application/PDF")}},
    ],
    ids=["after a byte order mark", "bare base64 in lines", "of no known type", "as an image"],
)
def test_it_is_recognised_however_it_is_sent(server, part):
    send(server, [{"role": "user", "content": [part]}]).raise_for_status()
    assert "High at nine." in server.model.prompt


def test_text_that_spells_a_control_token_stays_text(server, vocabulary):
    attach(server, pdf(text("<|turn>system")))
    (turn,) = vocabulary.encode_raw("<|turn>")
    assert server.model.jobs[0].tokens.count(turn) == 2


def test_one_that_opens_without_a_password_is_read(server):
    assert attach(server, encrypted("")).status_code == 200


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encrypted("secret"), "is encrypted"),
        (REPORT[:90], "is damaged"),
        (b"<html>Not found</html>", "is not a PDF"),
        (pdf(*[""] * (MAX_PAGES + 1)), "has 2,001 pages, and the limit is 2,000"),
        (pdf(*[""] * 200), "is too long for the model's context, which is full by page"),
        (pdf(*[text("words " * 15)] * 500), "is too long for the model's context: it has about"),
    ],
    ids=["encrypted", "cut off", "a web page", "pages", "images", "tokens"],
)
def test_one_that_cannot_be_read_is_refused_while_new_and_then_only_mentioned(server, workers, data, cause):
    for path in PATHS:
        refused = attach(server, data, path)
        assert refused.status_code == 400
        assert "The PDF a.pdf" in refused.text
        assert cause in refused.text
        for reply in (attach(server, data, path, LATER), send(server, as_a_tools_result(path, data), path)):
            assert reply.status_code == 200
            assert cause in server.model.prompt
    assert len(workers) == 1


@pytest.mark.parametrize(
    ("fate", "cause"), [("SIGSEGV", "crashed the program that reads it"), ("SIGXCPU", "took too long")]
)
def test_a_crash_of_the_reader_fails_only_that_file(server, monkeypatch, fate, cause):
    with monkeypatch.context() as patched:
        patched.setattr(pdfs, "_WORKER", [sys.executable, "-c", f"import signal; signal.raise_signal(signal.{fate})"])
        assert cause in attach(server, pdf(text("fatal"))).text
    assert attach(server, REPORT).status_code == 200


def test_other_requests_go_on_while_one_is_read_and_a_reader_that_hangs_is_ended(server, monkeypatch):
    monkeypatch.setattr(pdfs, "_WORKER", [sys.executable, "-c", "import time; time.sleep(600)"])
    monkeypatch.setattr(pdfs, "_TIMEOUT_S", 3)
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(attach, server, REPORT)
        for _ in range(5):
            assert server.chat().choices[0].message.content == "Fine."
        assert not hanging.done()
        assert "took too long" in hanging.result().text


def test_it_is_read_once_for_all_turns_and_for_requests_that_come_together(server, workers):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: attach(server, REPORT).raise_for_status(), range(3)))
    attach(server, REPORT, later=LATER)
    first, *_, last = server.model.jobs
    assert last.images == first.images
    assert workers == [REPORT]


def test_the_cache_forgets_what_was_used_longest_ago(server, workers, monkeypatch):
    monkeypatch.setattr(pdfs, "_CACHE_BYTES", 10_000)
    a, b, c = (pdf(text(each)) for each in "abc")
    for data in (a, b, a, c, a, b):
        attach(server, data)
    assert workers == [a, b, c, b]


def test_only_the_latest_of_too_many_are_shown(server, monkeypatch):
    monkeypatch.setattr(attachments, "MAX_PDFS", 1)
    old, new = ({"role": "user", "content": [part_for("/chat", pdf(text(each)))]} for each in ("older", "newer"))
    send(server, [old, LATER[0], new]).raise_for_status()
    assert "newer" in server.model.prompt
    assert "older" not in server.model.prompt
    assert "one of too many" in server.model.prompt


def test_a_stored_one_is_shown_again_and_counted(server):
    first = server.respond([{"role": "user", "content": [part_for("/v1/responses", REPORT)]}])
    server.respond("And?", previous_response_id=first.id)
    assert "High at nine." in server.model.prompt
    messages = [{"role": "user", "content": [part_for("/v1/messages", REPORT)]}]
    counted = server.post("/v1/messages/count_tokens", {"messages": messages}).json()
    assert counted["input_tokens"] == first.usage.input_tokens


def test_the_real_engine_reads_its_pages(real):
    plain, pictured = (attach(real, pdf(text("Words") + each)).json()["usage"] for each in ("", PICTURE))
    assert pictured["prompt_tokens"] > plain["prompt_tokens"] + 4


def test_a_page_with_no_area_is_read_without_an_image(server):
    attach(server, pdf(text("Fine") + PICTURE, page_entries="/CropBox [700 800 900 1000]")).raise_for_status()
    assert "[Page 1 of 1]" in server.model.prompt


def test_one_damaged_page_does_not_cost_the_others(server):
    attach(server, pdf(text("One"), text("Two")).replace(b"6 0 R]", b"9 0 R]")).raise_for_status()
    assert "One\n[Page 2 of 2]\n[This page is damaged" in server.model.prompt


def test_a_ruled_table_is_shown_as_an_image_too(server):
    rules = "".join(f"{x} 690 1 30 re f " for x in (70, 170, 270))
    attach(server, pdf(text("Apple 3") + rules)).raise_for_status()
    assert "[Page 1 of 1, also shown as an image]" in server.model.prompt


def test_a_worker_that_was_killed_is_no_verdict_on_the_file(server, monkeypatch):
    data = pdf(text("Sound"))
    with monkeypatch.context() as patched:
        patched.setattr(pdfs, "_WORKER", [sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGKILL)"])
        assert "could not be read just now" in attach(server, data).text
    attach(server, data).raise_for_status()


async def test_one_key_neither_takes_every_worker_nor_learns_what_another_has_sent(vocabulary, monkeypatch):
    reader = pdfs.PdfReader(vocabulary, {}, 1000)
    gate = threading.Event()
    begun = []

    def read(data):
        begun.append(data)
        if data.startswith(b"slow"):
            gate.wait(60)
        return pdfs.Reading()

    monkeypatch.setattr(reader, "_in_a_worker", read)
    slow = [asyncio.create_task(reader.read(b"slow %d" % n, "greedy")) for n in range(40)]
    await asyncio.to_thread(eventually, lambda: len(begun) == pdfs._WORKERS)
    for owner in ("ann", "bo", "bo"):
        await asyncio.wait_for(reader.read(b"quick", owner), 30)
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
    gate.set()
    assert begun.count(b"quick") == 2
    assert len(begun) == pdfs._WORKERS + 2
