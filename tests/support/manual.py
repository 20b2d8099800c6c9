"""The manual's own examples, for tests to run."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, heading, language):
    section = (DOCS / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
    found = re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    assert found, f"{page} has no {language} under {heading}"
    return found


def recipes(page, heading):
    """Each block's commands, without their comments."""
    return [[line.partition("  #")[0].strip() for line in block.splitlines()] for block in blocks(page, heading, "sh")]


def examples(languages):
    pages = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
    return [
        each for page in pages for each in re.findall(rf"```(?:{languages})\n(.*?)```", page.read_text(), re.DOTALL)
    ]
