import re

from serve_app.demo import lessons

SCENE_PATTERN = "".join(f"({'|'.join(map(re.escape, row))})" for row in lessons.SCENE)
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather for a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]


def slowly(steps=150):
    """Request fields that make each block take that many steps."""
    return {"num_inference_steps": steps, "confidence_threshold": 0}


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
