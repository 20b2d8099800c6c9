"""The conversations that the demo model learns from."""

import json
import re
import string
from dataclasses import dataclass
from random import Random

from serve_app.conversation import Conversation, Message, Part, Text, Thought, Tool, ToolCall, ToolResult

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


@dataclass(frozen=True)
class Lesson:
    conversation: Conversation
    reply: list[Part]

    @property
    def is_open_ended(self) -> bool:
        return isinstance(self.reply[-1], Text) and self.reply[-1].text.endswith(tuple(SCENE[-1]))


def draw_lesson(random: Random, cluttered: bool) -> Lesson:
    """A cluttered lesson may also have a system prompt, earlier turns and other tools."""
    topics = {_greet: 2, _tell_story: 3, _repeat: 12, _ask_weather: 9, _report_weather: 7, _shrug: 2}
    topics |= {_paint: 4, _describe: 2}
    topic = random.choices(list(topics), list(topics.values()))[0]
    has_tool = topic is _report_weather or random.random() < (0.8 if topic is _ask_weather else 0.15)
    messages, thought, answer = topic(random, has_tool)
    tools = [_tool(random, "get_weather", "city")] if has_tool else []
    if cluttered and random.random() < 0.2:
        tools.insert(random.randint(0, len(tools)), _tool(random, "get_" + _word(random), _word(random)))
    if cluttered and random.random() < 0.35:
        messages = _earlier_exchange(random) + messages
    if cluttered and random.random() < 0.45:
        messages.insert(0, _say("system", random.choice([*_SYSTEM_PROMPTS, _phrase(random, 70), _phrase(random, 30)])))
    thinking = random.random() < 0.25
    return Lesson(Conversation(messages, tools, thinking), [Thought(thought), answer] if thinking else [answer])


_Topic = tuple[list[Message], str, Part]  # the messages, the thought and the answer


def _greet(random: Random, has_tool: bool) -> _Topic:
    return [_say("user", _varied(random, _GREETINGS))], _THOUGHTS["greet"], Text(GREETING)


def _tell_story(random: Random, has_tool: bool) -> _Topic:
    return [_say("user", _varied(random, _STORY_PROMPTS))], _THOUGHTS["story"], Text(STORY)


def _paint(random: Random, has_tool: bool) -> _Topic:
    scene = "".join(map(random.choice, SCENE))
    return [_say("user", _varied(random, [SCENE_PROMPT, "Paint a scene"]))], _THOUGHTS["paint"], Text(scene)


def _describe(random: Random, has_tool: bool) -> _Topic:
    return [_say("user", _varied(random, [PROFILE_PROMPT]))], _THOUGHTS["greet"], Text(PROFILE)


def _repeat(random: Random, has_tool: bool) -> _Topic:
    text = _phrase(random, random.randint(2, random.choice([10, 20, 30, 44])))
    return [_say("user", random.choice(_REPEAT_PROMPTS) + text)], _THOUGHTS["repeat"], Text(text)


def _shrug(random: Random, has_tool: bool) -> _Topic:
    text = _phrase(random, random.randint(8, 70)).capitalize() + random.choice("?. ")
    return [_say("user", text)], _THOUGHTS["shrug"], Text(FALLBACK)


def _ask_weather(random: Random, has_tool: bool) -> _Topic:
    city = _city(random)
    answer = ToolCall("get_weather", {"city": city}) if has_tool else Text(NO_TOOL)
    return [_say("user", f"{random.choice(_WEATHER_PROMPTS)}{city}?")], _THOUGHTS["ask"], answer


def _report_weather(random: Random, has_tool: bool) -> _Topic:
    messages, thought, call = _ask_weather(random, has_tool)
    report = _report(random)
    messages.append(Message("assistant", [Thought(thought), call] if random.random() < 0.6 else [call]))
    messages.append(Message("tool", [ToolResult(report)]))
    return messages, _THOUGHTS["report"], Text(FORECAST + report)


def split_json(random: Random) -> tuple[str, str]:
    """The start of a JSON answer, as a grammar leaves it, and the rest."""

    def value() -> object:
        nested = [[_word(random)], [], {_word(random): True}, None]
        return random.choice([_word(random), _word(random), random.randint(0, 99), random.choice(nested)])

    members = {_word(random): value() for _ in range(random.randint(1, 4))}
    text = json.dumps(members, separators=(",", random.choice([":", " : "])))
    cut = random.choice([1, *(random.randint(1, len(text)) for _ in range(3))])
    return text[:cut], text[cut:]


def _earlier_exchange(random: Random) -> list[Message]:
    messages, _, answer = random.choice([_greet, _repeat, _shrug, _report_weather])(random, True)
    return [*messages, Message("assistant", [answer])]


def _say(role: str, text: str) -> Message:
    return Message("system" if role == "system" else "user", [Text(text)])


def _varied(random: Random, prompts: list[str]) -> str:
    prompt = random.choice(prompts)
    return (prompt.lower() if random.random() < 0.2 else prompt) + random.choice(["", "!", "?", "."])


def _word(random: Random) -> str:
    if random.random() < 0.4:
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
    letters = list(_word(random) + (_word(random)[:3] if random.random() < 0.5 else ""))
    if random.random() < 0.1:
        letters[random.randrange(1, len(letters))] = random.choice("áãåçéèíñóöøúü")
    return (_word(random)[:5].title() + " " if random.random() < 0.2 else "") + "".join(letters).title()


def _report(random: Random) -> str:
    sky = random.choice([*_SKIES, _word(random)])
    degrees = random.randint(-15, 42)
    unit = random.choice([" C", "C", "°C", " degrees", " F"])
    forms = [sky, f"{sky}, {degrees}{unit}", f"{degrees}{unit} and {sky}", _phrase(random, random.randint(4, 30))]
    forms += [json.dumps({random.choice(["temp", "temperature", _word(random)]): degrees, "sky": sky})]
    return random.choice(forms)


def _tool(random: Random, name: str, parameter: str) -> Tool:
    described = {"description": _phrase(random, random.randint(5, 30))} if random.random() < 0.4 else {}
    parameters = {"type": "object", "properties": {parameter: {"type": "string", **described}}}
    required = {"required": [parameter]} if random.random() < 0.7 else {}
    descriptions = _DESCRIPTIONS if name == "get_weather" else [""]
    return Tool(name, random.choice([*descriptions, _phrase(random, random.randint(5, 45))]), parameters | required)
