"""Clients that keep asking while an operator works, and check every reply."""

import json
import shutil
import threading
import time
from collections import Counter
from contextlib import contextmanager

import httpx
from safetensors.torch import load_file, save_file

from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.demo import lessons
from tests.support.serving import eventually, frames

_EMBEDDING = "model.decoder.embed_tokens.weight"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "decoding": "causal", "temperature": 0, "max_tokens": 99}


def copy_of_demo(folder, change=lambda tensors: None):
    shutil.copytree(Checkpoint(DEMO_MODEL).repository.folder, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")
    return folder


def renumbered_demo(folder):
    """It says the same as the demo, but its letters have other ids. So each garbles the other's jobs."""
    tokenizer = json.loads(Checkpoint(DEMO_MODEL).file("tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    letters = "abcdefghijklmnopqrstuvwxyz"
    ids = [vocabulary[letter] for letter in letters]
    vocabulary |= dict(zip(letters, reversed(ids), strict=True))

    def swap_rows(tensors):
        tensors[_EMBEDDING][ids[::-1]] = tensors[_EMBEDDING][ids]

    (copy_of_demo(folder, swap_rows) / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


class Traffic:
    def __init__(self, url, headers):
        self.right, self.wrong, self.health = Counter(), [], Counter()  # `right` is by the model that answered
        self.is_over = False
        self._http = httpx.Client(base_url=url, headers=headers, timeout=240, trust_env=False)

    def reaches(self, model):
        before = self.right[model]
        eventually(lambda: self.right[model] > before + 1 or self.wrong, 240)
        assert not self.wrong

    def keep_asking(self, stream):
        while not self.is_over:
            try:
                self.health[self._http.get("/health").status_code] += 1
                self._check(self._http.post("/chat", json=HELLO | {"stream": stream}), stream)
            except (httpx.HTTPError, KeyError) as error:
                self.wrong.append(repr(error))
            time.sleep(0.6)

    def _check(self, response, stream):
        chunks = frames(response.raise_for_status()) if stream else [response.raise_for_status().json()]
        text = "".join(each["choices"][0]["delta" if stream else "message"].get("content") or "" for each in chunks)
        if text == lessons.GREETING:
            self.right[chunks[0]["model"]] += 1
        else:
            self.wrong.append(response.text)


@contextmanager
def traffic(url, headers=None):
    clients = Traffic(url, headers)
    threads = [threading.Thread(target=clients.keep_asking, args=[stream]) for stream in (False, True)]
    for thread in threads:
        thread.start()
    try:
        yield clients
    finally:
        clients.is_over = True
        for thread in threads:
            thread.join()
    assert clients.right
    assert not clients.wrong
