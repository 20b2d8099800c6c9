"""What Ray's cancelling of a request looks like in the log."""

import asyncio
import gc
import json

import pytest
from ray.exceptions import TaskCancelledError
from ray.serve.exceptions import RequestCancelledError

from deployments.disconnects import DisconnectMiddleware, abandon
from serve_app.api.app import create_app
from tests.support.scripts import ScriptedBackend
from tests.support.serving import serving

HI = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}


@pytest.mark.parametrize("has_body", [True, False])
async def test_a_cancelled_receive_is_no_failure(tiny_folder, vocabulary, tmp_path, caplog, has_body):
    unread = [{"type": "http.request", "body": json.dumps(HI).encode()}] if has_body else []

    async def receive():
        if not unread:
            raise TaskCancelledError
        return unread.pop()

    async def send(message):
        pass

    contexts = []
    with serving(tiny_folder, ScriptedBackend(vocabulary), tmp_path) as server:
        server.model.say(["Some ", asyncio.Event()])
        scope = {"type": "http", "method": "POST", "path": "/chat", "query_string": b"", "headers": []}
        await DisconnectMiddleware(create_app(server.service, contexts.append))(scope, receive, send)
    assert [each.outcome for each in contexts] == ["disconnected"]
    assert "failed" not in caplog.text


async def test_an_abandoned_read_logs_nothing(caplog):
    async def read():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise RequestCancelledError("id") from None

    reading = asyncio.ensure_future(read())
    await asyncio.sleep(0)
    abandon(reading)
    await asyncio.wait([reading])
    del reading
    await asyncio.sleep(0)
    gc.collect()
    assert not caplog.records
