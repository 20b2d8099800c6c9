"""The real ingress and store, over a model that copies a file in capitals with whichever tools it is offered."""

import re

from deployments import app
from serve_app.gemma.vocabulary import Vocabulary
from tests.support.scripts import Q, ScriptedBackend, calling

TASK = "Read {folder}/in.txt and write it to {folder}/out.txt in capitals."


def next_output(prompt):
    task = re.search(r"Read (\S+)/in\.txt", prompt)
    tools = set(re.findall(r"<\|tool>declaration:([^{]+)\{", prompt))
    if not task or not tools:  # a title, or some other aside
        return "Copying a file<turn|>"
    source = f"{Q}{task[1]}/in.txt{Q}"
    target = f"{Q}{task[1]}/out.txt{Q}"
    results = re.findall(r"<\|tool_response>(.*?)<tool_response\|>", prompt, re.DOTALL)
    text = "".join(re.findall(r"password-\w+", results[0])[:1]).upper() if results else ""
    steps = {
        "Read": [("Read", f"file_path:{source}"), ("Write", f"content:{Q}{text}{Q},file_path:{target}")],
        "read": [("read", f"filePath:{source}"), ("write", f"content:{Q}{text}{Q},filePath:{target}")],
        "read_file": [("read_file", f"path:{source}"), ("write_file", f"path:{target},text:{Q}{text}{Q}")],
        "exec_command": [
            ("exec_command", f"cmd:{Q}{command}{Q}") for command in ("cat in.txt", f"echo {text} > out.txt")
        ],
    }
    (plan,) = (steps[name] for name in steps.keys() & tools)
    opening = "" if prompt.endswith("<|channel>thought\n") else "<|channel>thought\n"
    action = calling(*plan[len(results)]) if len(results) < len(plan) else "All copied.<turn|>"
    return f"{opening}Next step.<channel|>{action}"


class Model:
    def __init__(self, version, settings, gpus):
        self._vocabulary = Vocabulary.of(version.checkpoint)
        self._version = version

    def reconfigure(self, user_config):
        pass

    def record_replica_metadata(self):
        return {"fingerprint": self._version.fingerprint, "version": self._version.to_json()}

    async def generate(self, job):
        backend = ScriptedBackend(self._vocabulary, block_size=16)
        backend.say(next_output(self._vocabulary.spell(job.tokens)))
        async for update in backend(job, ""):
            yield update


def build(args):
    app.Model = Model
    return app.build(args)
