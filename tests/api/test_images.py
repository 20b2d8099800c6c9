"""Images in a request, sent inline or fetched from a URL."""

import io
import re
import struct
import zlib

import pytest
from fastapi import FastAPI, Request
from PIL import Image, ImageOps
from starlette.responses import RedirectResponse, Response

from serve_app import conversation
from serve_app.gemma.prompt.images import MAX_IMAGE_BYTES, decode
from serve_app.gemma.vocabulary import Control
from serve_app.generation import images
from tests.support.images import data_url, encoded, noise
from tests.support.serving import listening

PNG = encoded(noise(1))
OTHER = encoded(noise(2, (20, 90)))
RED = (255, 0, 0)
WHITE = (255, 255, 255)


def show(server, *urls):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return server.post("/chat", {"messages": [{"role": "user", "content": content}], "stream": True})


def test_images_in_messages_and_results_in_every_protocol(server, vocabulary):
    urls = [data_url(PNG), data_url(OTHER)]
    chat = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look"}}]}
    server.chat(
        messages=[
            {"role": "user", "content": chat[:1]},
            call,
            {"role": "tool", "tool_call_id": "c", "content": chat[1:]},
        ]
    )

    blocks = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}}
        for url in urls
    ]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks[1:]}]}
    server.message(messages=[{"role": "user", "content": blocks[:1]}, use, result])

    parts = [{"type": "input_image", "image_url": url} for url in urls]
    output = {"type": "function_call_output", "call_id": "c", "output": parts[1:]}
    server.respond(
        [{"role": "user", "content": parts[:1]}, {"type": "function_call", "call_id": "c", "name": "look"}, output]
    )

    job, *others = server.model.jobs
    assert all((other.tokens, other.images) == (job.tokens, job.images) for other in others)
    assert [placed.image.width > placed.image.height for placed in job.images] == [True, False]
    for placed in job.images:
        expected = [Control.IMAGE, *[Control.IMAGE_PLACE] * placed.image.token_count, Control.END_IMAGE]
        assert job.tokens[placed.start - 1 : placed.end + 1] == vocabulary.encode(expected)


def test_googles_convention_sets_an_image_off_with_blank_lines(start):
    content = [{"type": "text", "text": "A"}, {"type": "image_url", "image_url": {"url": data_url(PNG)}}]
    for settings, margin in (({}, "\n\n"), ({"image_convention": "transformers"}, "")):
        server = start(**settings)
        server.chat(messages=[{"role": "user", "content": [*content, content[0]]}])
        assert re.search(f"user\nA{margin}<\\|image>.*<image\\|>{margin}A<turn", server.model.prompt)


def red(mode="RGB"):
    return Image.new("RGB", (20, 20), RED).convert(mode)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(red(), "JPEG"), RED),
        (encoded(red(), "WEBP", lossless=True), RED),
        (encoded(red("P"), "GIF"), RED),
        (encoded(red("CMYK"), "JPEG"), RED),
        (encoded(Image.new("RGBA", (20, 20), (0, 0, 0, 0))), WHITE),
        (encoded(Image.new("P", (20, 20), 0), transparency=0), WHITE),
        (encoded(Image.new("I;16", (20, 20), 128 * 257)), (128, 128, 128)),
        *((encoded(red(), format), RED) for format in ("BMP", "TIFF", "AVIF")),
        (encoded(Image.new("I;16B", (20, 20), 0x8080), "TIFF"), (128, 128, 128)),
        (encoded(red(), "JPEG", exif=b"Exif\0\0not a header"), RED),
        (encoded(red(), icc_profile=bytes(2**21)), RED),
    ],
    ids=[
        "jpeg",
        "webp",
        "gif",
        "cmyk",
        "alpha",
        "palette alpha",
        "16-bit",
        "bmp",
        "tiff",
        "avif",
        "16-bit tiff",
        "exif",
        "icc",
    ],
)
def test_an_image_looks_as_it_does_to_a_person(data, colour):
    assert tuple(decode(data, {}).rgb[:3]) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for format in ("JPEG", "PNG", "TIFF", "AVIF"):
        data = encoded(noise(1), format, exif=exif)
        assert decode(data, {}).rgb == decode(encoded(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))), {}).rgb


def test_a_phones_largest_photo_is_scaled_as_it_is_decoded():
    image = decode(encoded(Image.new("L", (16320, 12240), 99), "JPEG"), {})
    assert image.width == 912
    assert image.height == 672
    assert image.rgb[0] == 99


def test_a_conversation_holds_as_many_images_as_fit_and_decodes_each_once(server, monkeypatch):
    decoded = []
    monkeypatch.setattr(
        images, "decode", lambda data, settings: decoded.append(data) or decode(data, {"max_soft_tokens": 4})
    )
    urls = [data_url(encoded(noise(seed, (2, 2)))) for seed in range(600)]
    assert show(server, *urls[:150]).status_code == 200
    assert show(server, *urls[:151]).status_code == 200
    assert len(server.model.jobs[-1].images) == 151
    assert len(decoded) == 151
    assert "prompt is too long" in show(server, *urls).text


def claiming(side):
    """A PNG whose header alone is that large."""
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("urls", "named"),
    [
        ([data_url(PNG[:200])], "could not be decoded"),
        ([data_url(encoded(red(), "PCX"))], "PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF"),
        (["data:image/png;base64,%%%"], "base64"),
        ([data_url(claiming(9000))], "pixels"),
        ([data_url(claiming(70_000))], "pixels"),
        ([data_url(bytes(MAX_IMAGE_BYTES + 3))], "20 MiB"),
        ([data_url(PNG)] * 1000, "prompt is too long"),
        ([data_url(b"x", "application/pdf")], "is not a PDF"),
        ([data_url(b"x", "video/mp4")], "video/mp4"),
        (["file:///picture.png"], "image_hosts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, urls, named):
    response = show(server, *urls)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_only_allowed_hosts_are_fetched_from_and_redirects_cannot_leave_them(start):
    app = FastAPI()
    asked = []

    @app.get("/{name}")
    def serve(name: str, to: str = ""):
        asked.append(name)
        return RedirectResponse(to) if to else Response(PNG, 200 if name.endswith(".png") else 404)

    with listening(app) as (allowed, _), listening(app) as (other, _):
        server = start(image_hosts=allowed.removeprefix("http://"))
        assert show(server, f"{allowed}/a?to=/b.png").status_code == 200
        assert "status 404" in show(server, f"{allowed}/absent").text
        for url in (f"{other}/secret.png", f"{allowed}/a?to={other}/secret.png"):
            assert "image_hosts" in show(server, url).text
        assert show(start(), f"{allowed}/secret.png").status_code == 400
    assert "secret.png" not in asked


def test_a_fetch_gives_up_on_a_fourth_redirect_and_on_a_host_that_is_silent(start, monkeypatch):
    app = FastAPI()

    @app.get("/{hops}")
    async def serve(request: Request, hops: int, silent: bool = False):
        if silent:
            await request.body()
            await request.receive()  # It returns when the client has left.
        return RedirectResponse(f"/{hops - 1}") if hops else Response(PNG)

    with listening(app) as (url, _):
        server = start(image_hosts=url.removeprefix("http://"))
        assert show(server, f"{url}/3").status_code == 200
        assert "too many redirects" in show(server, f"{url}/4").text
        monkeypatch.setattr(images, "_FETCH_TIMEOUT_S", 0.05)
        assert "could not be fetched: TimeoutError" in show(server, f"{url}/0?silent=1").text


def test_a_request_waits_once_for_a_silent_host_of_earlier_images(start, monkeypatch):
    app = FastAPI()
    asked = []

    @app.get("/{name}")
    async def serve(request: Request, name: str):
        asked.append(name)
        await request.body()
        await request.receive()  # It returns when the client has left.

    monkeypatch.setattr(images, "_FETCH_TIMEOUT_S", 0.5)
    with listening(app) as (url, _):
        server = start(image_hosts=url.removeprefix("http://"))
        parts = [{"type": "image_url", "image_url": {"url": f"{url}/{name}"}} for name in "abc"]
        server.chat(messages=[{"role": "user", "content": parts}, {"role": "user", "content": "And?"}])
    assert server.model.prompt.count("TimeoutError") == 3
    assert set(asked) - {"c"} == set()


async def test_only_so_many_images_are_tried_in_vain(monkeypatch):
    tried = []
    monkeypatch.setattr(images, "_MAX_FAILURES", 2)
    monkeypatch.setattr(images, "decode", lambda data, settings: tried.append(data) or decode(data, settings))
    broken = [conversation.Image(data_url(bytes([number]))) for number in range(5)]
    loaded, failures = await images.ImageLoader([], {}, 4096).try_to_load(broken, required=())
    assert loaded == {}
    assert set(failures) == set(broken)
    assert tried == [b"\4", b"\3"]


async def test_an_image_that_is_shown_again_takes_no_more_room_among_the_decoded(monkeypatch):
    small = {"max_soft_tokens": 4}
    decoded = []
    monkeypatch.setattr(images, "_CACHE_BYTES", sum(len(decode(each, small).rgb) for each in (PNG, OTHER)))
    monkeypatch.setattr(images, "decode", lambda data, settings: decoded.append(data) or decode(data, settings))
    loader = images.ImageLoader([], small, 4096)
    third = encoded(noise(3))
    for data in (PNG, OTHER, PNG, PNG, OTHER, third, PNG):
        await loader.load([conversation.Image(data_url(data))])
    assert decoded == [PNG, OTHER, third, PNG]


def test_an_image_is_resized_with_the_checkpoints_filter():
    nearest, bicubic = (decode(PNG, {"max_soft_tokens": 4, "resample": each}).rgb for each in (0, 3))
    assert nearest != bicubic == decode(PNG, {"max_soft_tokens": 4}).rgb
