"""Run by the Agents SDK's own Python: agents_sdk_loop.py TASK"""

import sys
from pathlib import Path

from agents import Agent, Runner, function_tool, set_tracing_disabled


@function_tool
def read_file(path: str) -> str:
    return Path(path).read_text()


@function_tool
def write_file(path: str, text: str) -> str:
    Path(path).write_text(text)
    return "written"


set_tracing_disabled(True)
print(Runner.run_sync(Agent(name="copier", model="gemma", tools=[read_file, write_file]), sys.argv[1]).final_output)
