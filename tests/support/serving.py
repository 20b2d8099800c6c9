"""The real ASGI application on a loopback port, without Ray."""

import asyncio
import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import anthropic
import httpx
import openai
import uvicorn

from serve_app.api.app import create_app
from serve_app.api.service import Engines, Service
from serve_app.generation.generator import Generator
from serve_app.settings.schema import Settings
from serve_app.store.entries import Retention
from serve_app.store.sqlite import SqliteStore
from tests.support.adapters import checkpoint_with

_STRICT = {"api_key": "unused", "max_retries": 0, "timeout": 120, "_strict_response_validation": True}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def frames(response):
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


@dataclass
class Clients:
    url: str

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", **_STRICT)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, **_STRICT)

    @cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def post(self, path, body, **options):
        return self.http.post(path, json=body, **options)

    def chat(self, text="Hi", messages=None, **fields):
        messages = messages or [{"role": "user", "content": text}]
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def message(self, text="Hi", messages=None, max_tokens=500, **fields):
        messages = messages or [{"role": "user", "content": text}]
        return self.anthropic.messages.create(model="any", messages=messages, max_tokens=max_tokens, **fields)

    def respond(self, input="Hi", **fields):
        return self.openai.responses.create(model="any", input=input, **fields)


@contextmanager
def listening(app, lifespan="off"):
    """Yields the URL and the server's event loop."""
    listener = socket.create_server(("127.0.0.1", 0))
    loop = asyncio.new_event_loop()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan=lifespan))
    thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([listener])], daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", loop
    finally:
        eventually(lambda: server.started)
        server.should_exit = True
        server.force_exit = lifespan == "off"
        thread.join(10)


@contextmanager
def serving(model, backend, folder, store=None, **given):
    settings = Settings(**given)
    checkpoint = checkpoint_with(model, **settings.adapters)
    store = store or SqliteStore(str(folder / "responses.db"), Retention(3600, 2**26))

    async def health():
        return clients.health

    async def engines():
        return clients.engines

    async def metrics(caller):
        return b"ray_easel_steps_total 1.0\n"

    contexts = []
    service = Service(settings, checkpoint, Generator(checkpoint, settings, backend), store, health, engines, metrics)
    lifespan = "on" if settings.api_keys_file else "off"
    with listening(create_app(service, contexts.append, lambda: clients.service), lifespan) as (url, loop):
        clients = Clients(url)
        clients.model = backend
        clients.contexts = contexts
        clients.loop = loop
        clients.health = "ok"
        clients.run = lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result()
        clients.engines = Engines()
        clients.service = service
        yield clients


def engine_backend(engine):
    return lambda job, session: engine.generate(job)
