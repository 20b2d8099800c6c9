"""A System One request as a state and questions."""

import base64
import json
import re
from collections.abc import Mapping

from serve_app.api.decisions import schema
from serve_app.conversation import Image
from serve_app.errors import InvalidRequest
from serve_app.gemma.prompt.decisions import Content, Question

_WITHOUT_INSTRUCTIONS = {"noul": "Is it true?", "choice": "Which option fits best?", "score": "Which level fits best?"}


class Wording:
    """Turns a request's values into text, with each asset's image in the place of its name."""

    def __init__(self, assets: Mapping[str, schema.Asset], parts: Mapping[str, bytes]) -> None:
        self._images = {name: _image(name, asset, parts) for name, asset in assets.items()}
        # Inside a value that is written as JSON, a name appears with JSON's escapes.
        self._images |= {_escaped(name): image for name, image in self._images.items()}
        longest_first = sorted(self._images, key=len, reverse=True)
        any_name = "|".join(map(re.escape, longest_first))
        self._names = re.compile(f"({any_name})")

    def state(self, request: schema.SystemOneRequest) -> Content:
        state = [*map(Image, request.images), *self._content(request.state)]
        if request.instructions:
            return [*self._content(request.instructions), "\n\n", *state]
        return state

    def question(self, asked: schema.Asked) -> Question:
        text = self._content(asked.instructions or _WITHOUT_INSTRUCTIONS[asked.type])
        match asked:
            case schema.ScoreQuestion():
                options = [self._content(level) for level in asked.criteria]
            case schema.Noul():
                options = [self._option("yes", asked.criteria.true), self._option("no", asked.criteria.false)]
            case schema.ChoiceQuestion():
                options = [self._option(name, meaning) for name, meaning in asked.criteria.items()]
        return Question(text, options)

    def _option(self, name: str, meaning: schema.Described | None) -> Content:
        if not meaning:
            return self._content(name)
        return [*self._content(name), ": ", *self._content(meaning)]

    def _content(self, value: schema.Described) -> Content:
        text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if not self._images:
            return [text]
        return [self._images.get(piece, piece) for piece in self._names.split(text)]


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _image(name: str, asset: schema.Asset, parts: Mapping[str, bytes]) -> Image:
    encoded = asset.data_base64
    if asset.part is not None:
        if asset.part not in parts:
            raise InvalidRequest(f"The asset {name[:60]!r} names a part that the body does not have.", "assets")
        encoded = base64.b64encode(parts[asset.part]).decode()
    if not encoded:
        raise InvalidRequest(f"The asset {name[:60]!r} has no image. Give it data_base64 or a part.", "assets")
    return Image(f"data:;base64,{encoded}")
