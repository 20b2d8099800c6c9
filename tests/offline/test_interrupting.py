"""Ctrl-C while `LLM` or `easel batch` is answering a list."""

import signal
import threading

import pytest

from serve_app import LLM
from tests.support.demo import slowly
from tests.support.serving import eventually


def test_ctrl_c_ends_the_running_requests_and_starts_no_more():
    with LLM("easel-demo", max_batch_size=1, kv_cache_gb=0.1) as llm:
        core = llm._app._engine.core

        def interrupt():
            eventually(lambda: core.busy)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        try:
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                llm.chat(["Hello"] * 9, ignore_eos=True, max_tokens=9999, progress=False, **slowly(256))
        finally:
            signal.signal(signal.SIGINT, earlier)
        eventually(lambda: not core.busy, 20)
        assert llm.chat("Repeat: blue", temperature=0).text == "blue"
        eventually(lambda: not core.busy, 20)
