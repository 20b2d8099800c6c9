"""The conversations that the demo model learns from."""

import json
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, TypeVar

from serve_app.conversation import Conversation, JsonObject, Message, Part, Text, Thought, Tool, ToolCall, ToolResult

GREETING = "Hello! I am easel-demo, a tiny DiffusionGemma for trying the server."
STORY = (
    "I start each block as pure noise. At every step I guess all of its tokens at once, keep the ones I am sure of, "
    "and try the rest again. When the block stops changing it is sent to you, and the next one begins."
)
PROFILE = '{"name": "easel-demo", "layers": 3, "canvas": 32, "toy": true}'
# Any choice of one phrase from each row is right, so the model cannot know the sentence until it has written it.
SCENE = [
    ["A", "One", "That", "Some", "This"],
    [" pale", " golden", " sleepy", " crimson", " silent", " patient"],
    [" heron", " otter", " badger", " sailor", " painter", " lantern"],
    [" drifts", " waits", " dances", " wanders", " glows", " dreams"],
    [" beside", " beyond", " under", " behind", " above", " near"],
    [" the misty", " the frozen", " the amber", " the hollow", " the distant", " the violet"],
    [" harbour.", " orchard.", " meadow.", " bridge.", " river.", " tower."],
]
SCENE_PROMPT = "Paint me a picture"
PROFILE_PROMPT = "Describe yourself in JSON"
NO_TOOL = "Give me a get_weather tool and I will look it up."
FALLBACK = "I am only a toy. Say hello, or ask me how I write."

FORECAST = "The forecast says: "
_THOUGHTS = {
    "greet": "I should say who I am.",
    "story": "This takes a few blocks.",
    "repeat": "I will copy it.",
    "shrug": "I was not taught this.",
    "ask": "I need the weather tool.",
    "report": "I have the result.",
    "paint": "Any scene will do.",
}

_GREETINGS = ["Hello", "Hi", "Hey", "Hello there", "Hi there", "Good morning", "Who are you", "What are you"]
_GREETINGS += ["Hello, who are you", "Hi, what are you", "Say hello", "Introduce yourself"]
_STORY_PROMPTS = [
    "How do you write",
    "How do you work",
    "Tell me a story",
    "Explain diffusion",
    "Tell me how you write",
]
_REPEAT_PROMPTS = ["Repeat: ", "Repeat: ", "Repeat after me: ", "Repeat this: "]
_WEATHER_PROMPTS = ["What is the weather in "] * 4 + ["What's the weather in ", "What is the weather like in "]
_SKIES = ["sunny", "cloudy", "rain", "light rain", "snow", "fog", "windy", "clear"]
_SYSTEM_PROMPTS = ["You are a helpful assistant.", "Be brief.", "Answer in English."]
_DESCRIPTIONS = ["", "Get the weather for a city.", "Get the current weather in a city", "Look up the weather"]
_WORDS = " ".join([GREETING, STORY, *_GREETINGS, *_SYSTEM_PROMPTS, *_DESCRIPTIONS, "name of what why can"]).split()

# Set phrases and long words are whole tokens, which leaves the model's effort for what it must copy letter by letter.
_LONG_WORDS = re.findall(
    r" [a-z]{4,}", " ".join([GREETING, STORY, NO_TOOL, FALLBACK, *_SYSTEM_PROMPTS, *_DESCRIPTIONS])
)
_SCENE_WORDS = [phrase for row in SCENE[1:] for phrase in row] + ["One", "That", "Some", "This"]
PHRASES = [*_REPEAT_PROMPTS, *_WEATHER_PROMPTS, FORECAST, *_THOUGHTS.values(), *_LONG_WORDS, *_SCENE_WORDS]

# How often a lesson has each of these.
_THINKING = 0.25
_NEEDED_TOOL = 0.8
_UNNEEDED_TOOL = 0.15
_THOUGHT_BEFORE_CALL = 0.6
_LOWER_CASE_PROMPT = 0.2
_DESCRIBED_PARAMETER = 0.4
_REQUIRED_PARAMETER = 0.7
# How often a cluttered lesson has each of these.
_OTHER_TOOL = 0.2
_EARLIER_EXCHANGE = 0.35
_SYSTEM_PROMPT = 0.45
# How often a follow-up has each of these.
_FOLLOW_UP_SYSTEM_PROMPT = 0.1
_THINKING_BEFORE_STORY = 0.5  # The playground's suggestion asks for it.
# The weight of each number of exchanges before a follow-up.
_HISTORY_LENGTHS = {0: 5, 1: 22, 2: 8, 3: 4, 4: 3, 5: 3, 6: 1}
# How often a made-up word or city has each of these.
_EVEN_LETTERS = 0.4
_LONG_NAME = 0.5
_ACCENT = 0.1
_TWO_WORDS = 0.2

_Option = TypeVar("_Option")


@dataclass(frozen=True)
class Lesson:
    conversation: Conversation
    reply: list[Part]

    @property
    def is_scene(self) -> bool:
        return isinstance(self.reply[-1], Text) and self.reply[-1].text.endswith(tuple(SCENE[-1]))


class _Exchange(NamedTuple):
    messages: list[Message]
    thought: str
    answer: Part

    def as_history(self) -> list[Message]:
        return [*self.messages, Message("assistant", [self.answer])]

    def as_lesson(self, before: list[Message], tools: list[Tool], thinking: bool) -> Lesson:
        conversation = Conversation([*before, *self.messages], tools, thinking)
        if thinking:
            return Lesson(conversation, [Thought(self.thought), self.answer])
        return Lesson(conversation, [self.answer])


_Topic = Callable[[Random, bool], _Exchange]  # The flag says whether the model has the weather tool.


def draw_weighted(random: Random, weights: Mapping[_Option, int]) -> _Option:
    return random.choices(list(weights), list(weights.values()))[0]


def draw_lesson(random: Random, cluttered: bool) -> Lesson:
    """A cluttered lesson may also have a system prompt, an earlier exchange and another tool."""
    exchange, tools = _exchange_and_tools(random, draw_weighted(random, _LESSON_TOPICS))
    before: list[Message] = []
    if cluttered and random.random() < _OTHER_TOOL:
        place = random.randint(0, len(tools))
        tools.insert(place, _tool(random, "get_" + _word(random), _word(random)))
    if cluttered and random.random() < _EARLIER_EXCHANGE:
        earlier_topic = random.choice([_greet, _repeat, _shrug, _report_weather])
        before = earlier_topic(random, True).as_history()
    if cluttered and random.random() < _SYSTEM_PROMPT:
        before.insert(0, _system_message(random))
    return exchange.as_lesson(before, tools, thinking=random.random() < _THINKING)


def draw_follow_up(random: Random, untidy: bool) -> Lesson:
    """Any topic after any others, as when a visitor tries one suggestion after another.

    An untidy history may hold a tool's result that answers no call.
    """
    topic = draw_weighted(random, _FOLLOW_UP_TOPICS)
    exchange, tools = _exchange_and_tools(random, topic)
    before: list[Message] = []
    for _ in range(draw_weighted(random, _HISTORY_LENGTHS)):
        earlier_topic = random.choice(list(_FOLLOW_UP_TOPICS))
        had_tool = random.random() < _NEEDED_TOOL
        if earlier_topic is _report_weather and not untidy:
            had_tool = True
        before = earlier_topic(random, had_tool).as_history() + before
    if random.random() < _FOLLOW_UP_SYSTEM_PROMPT:
        before.insert(0, _system_message(random))
    thinking_chance = _THINKING_BEFORE_STORY if topic is _tell_story else _THINKING
    return exchange.as_lesson(before, tools, thinking=random.random() < thinking_chance)


def _exchange_and_tools(random: Random, topic: _Topic) -> tuple[_Exchange, list[Tool]]:
    if topic is _report_weather:
        has_tool = True
    elif topic is _ask_weather:
        has_tool = random.random() < _NEEDED_TOOL
    else:
        has_tool = random.random() < _UNNEEDED_TOOL
    exchange = topic(random, has_tool)
    if has_tool:
        return exchange, [_tool(random, "get_weather", "city")]
    return exchange, []


def _greet(random: Random, has_tool: bool) -> _Exchange:
    return _Exchange(_user_says(_varied(random, _GREETINGS)), _THOUGHTS["greet"], Text(GREETING))


def _tell_story(random: Random, has_tool: bool) -> _Exchange:
    return _Exchange(_user_says(_varied(random, _STORY_PROMPTS)), _THOUGHTS["story"], Text(STORY))


def _paint(random: Random, has_tool: bool) -> _Exchange:
    scene = "".join(map(random.choice, SCENE))
    prompt = _varied(random, [SCENE_PROMPT, "Paint a scene"])
    return _Exchange(_user_says(prompt), _THOUGHTS["paint"], Text(scene))


def _describe(random: Random, has_tool: bool) -> _Exchange:
    return _Exchange(_user_says(_varied(random, [PROFILE_PROMPT])), _THOUGHTS["greet"], Text(PROFILE))


def _repeat(random: Random, has_tool: bool) -> _Exchange:
    longest = random.choice([10, 20, 30, 44])
    text = _phrase(random, random.randint(2, longest))
    return _Exchange(_user_says(random.choice(_REPEAT_PROMPTS) + text), _THOUGHTS["repeat"], Text(text))


def _shrug(random: Random, has_tool: bool) -> _Exchange:
    text = _phrase(random, random.randint(8, 70)).capitalize() + random.choice("?. ")
    return _Exchange(_user_says(text), _THOUGHTS["shrug"], Text(FALLBACK))


def _ask_weather(random: Random, has_tool: bool) -> _Exchange:
    city = _city(random)
    messages = _user_says(f"{random.choice(_WEATHER_PROMPTS)}{city}?")
    if has_tool:
        return _Exchange(messages, _THOUGHTS["ask"], ToolCall("get_weather", {"city": city}))
    return _Exchange(messages, _THOUGHTS["ask"], Text(NO_TOOL))


def _report_weather(random: Random, has_tool: bool) -> _Exchange:
    asked = _ask_weather(random, has_tool)
    report = _report(random)
    call = [asked.answer]
    if random.random() < _THOUGHT_BEFORE_CALL:
        call.insert(0, Thought(asked.thought))
    messages = [*asked.messages, Message("assistant", call), Message("tool", [ToolResult(report)])]
    return _Exchange(messages, _THOUGHTS["report"], Text(FORECAST + report))


# Copying letter by letter is the hardest to learn, so the topics that need it weigh the most.
_LESSON_TOPICS: dict[_Topic, int] = {
    _greet: 2,
    _tell_story: 3,
    _repeat: 12,
    _ask_weather: 9,
    _report_weather: 7,
    _shrug: 2,
    _paint: 4,
    _describe: 2,
}
# The set replies weigh more here, since a long one is spoilt by a single wrong token.
_FOLLOW_UP_TOPICS: dict[_Topic, int] = {
    _greet: 4,
    _tell_story: 7,
    _repeat: 10,
    _ask_weather: 7,
    _report_weather: 4,
    _shrug: 1,
    _paint: 6,
    _describe: 5,
}


def split_json(random: Random) -> tuple[str, str]:
    """The start of a JSON answer, as a grammar leaves it, and the rest."""

    def value() -> object:
        nested = [[_word(random)], [], {_word(random): True}, None]
        return random.choice([_word(random), _word(random), random.randint(0, 99), random.choice(nested)])

    members = {_word(random): value() for _ in range(random.randint(1, 4))}
    text = json.dumps(members, separators=(",", random.choice([":", " : "])))
    cut = random.choice([1, *(random.randint(1, len(text)) for _ in range(3))])
    return text[:cut], text[cut:]


def _user_says(text: str) -> list[Message]:
    return [Message("user", [Text(text)])]


def _system_message(random: Random) -> Message:
    text = random.choice([*_SYSTEM_PROMPTS, _phrase(random, 70), _phrase(random, 30)])
    return Message("system", [Text(text)])


def _varied(random: Random, prompts: list[str]) -> str:
    prompt = random.choice(prompts)
    if random.random() < _LOWER_CASE_PROMPT:
        prompt = prompt.lower()
    return prompt + random.choice(["", "!", "?", "."])


def _word(random: Random) -> str:
    if random.random() < _EVEN_LETTERS:
        return "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 8)))
    # Weighted like real words, whose repeated letters are the hard part of copying.
    return "".join(random.choices("aaaeeeiiooouubcddfghkllmnnnprrrsssttvwy", k=random.randint(2, 9)))


def _phrase(random: Random, length: int) -> str:
    words: list[str] = []
    while sum(map(len, words)) + len(words) < length:
        odd = "".join(random.choices(string.digits * 3 + string.ascii_uppercase + string.punctuation, k=3))
        choices = [_word(random), _word(random).title(), random.choice(_WORDS), odd[: random.randint(1, 3)]]
        words.append(random.choices(choices, [6, 1, 2, 1])[0])
    return " ".join(words)[:length].strip()


def _city(random: Random) -> str:
    letters = list(_word(random))
    if random.random() < _LONG_NAME:
        letters += _word(random)[:3]
    if random.random() < _ACCENT:
        accented = random.choice("áãåçéèíñóöøúü")
        letters[random.randrange(1, len(letters))] = accented
    name = "".join(letters).title()
    if random.random() < _TWO_WORDS:
        return f"{_word(random)[:5].title()} {name}"
    return name


def _report(random: Random) -> str:
    sky = random.choice([*_SKIES, _word(random)])
    degrees = random.randint(-15, 42)
    unit = random.choice([" C", "C", "°C", " degrees", " F"])
    forms = [sky, f"{sky}, {degrees}{unit}", f"{degrees}{unit} and {sky}", _phrase(random, random.randint(4, 30))]
    forms += [json.dumps({random.choice(["temp", "temperature", _word(random)]): degrees, "sky": sky})]
    return random.choice(forms)


def _tool(random: Random, name: str, parameter: str) -> Tool:
    schema = {"type": "string"}
    if random.random() < _DESCRIBED_PARAMETER:
        schema["description"] = _phrase(random, random.randint(5, 30))
    parameters: JsonObject = {"type": "object", "properties": {parameter: schema}}
    if random.random() < _REQUIRED_PARAMETER:
        parameters["required"] = [parameter]
    descriptions = _DESCRIPTIONS if name == "get_weather" else [""]
    made_up = _phrase(random, random.randint(5, 45))
    return Tool(name, random.choice([*descriptions, made_up]), parameters)
