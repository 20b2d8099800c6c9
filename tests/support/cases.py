import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "cases"


def rows(name):
    with (FOLDER / name).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def each_case(name):
    return pytest.mark.parametrize("case", rows(name), ids=lambda case: case["id"])
