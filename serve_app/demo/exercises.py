"""The demo's three decisions and its one fill-in."""

import json
from random import Random

from serve_app.gemma import infill
from serve_app.gemma.infill import Gap
from serve_app.gemma.prompt import decisions
from serve_app.gemma.prompt.decisions import Question

_SKIES = ["sunny", "cloudy", "rain", "snow"]
_WARMTH = ["cold", "mild", "hot"]
_DEGREES = [(-9, 9), (10, 24), (25, 39)]  # the lowest and the highest for each warmth
_IS_IT_RAINING = Question(["Is it raining?"], [["yes"], ["no"]])
_WHAT_SKY = Question(["What is the sky like?"], [[sky] for sky in _SKIES])
_HOW_WARM = Question(["How warm is it?"], [[warmth] for warmth in _WARMTH])
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*"}
PHRASES = [decisions.INSTRUCTION, infill.INSTRUCTION, infill.GAP, "<FILE>\n", "</FILE>"]


def draw_decision(random: Random) -> tuple[str, Question, str]:
    """A weather report, a question about it, and the right label."""
    sky = random.choice(_SKIES)
    warmth = random.randrange(len(_WARMTH))
    degrees = random.randint(*_DEGREES[warmth])
    reports = [f"{sky}, {degrees} C"] * 2 + [f"{degrees} C and {sky}", json.dumps({"sky": sky, "temp": degrees})]
    answers = [(_IS_IT_RAINING, int(sky != "rain")), (_WHAT_SKY, _SKIES.index(sky)), (_HOW_WARM, warmth)]
    question, answer = random.choice(answers)
    return random.choice(reports), question, question.labels[answer]


def draw_gap(random: Random) -> tuple[Gap, str]:
    name, operator = random.choice(list(_OPERATORS.items()))
    suffix = random.choice(["\n", f"\n\nprint({name}({random.randint(0, 9)}, {random.randint(0, 9)}))\n", ""])
    written = random.choice(["return ", ""])
    gap = Gap(f"def {name}(a, b):\n    {written}", suffix)
    middle = f"return a {operator} b".removeprefix(written)
    return gap, middle
