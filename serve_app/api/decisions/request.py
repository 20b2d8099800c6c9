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
        self._images |= {json.dumps(name, ensure_ascii=False)[1:-1]: image for name, image in self._images.items()}
        self._names = re.compile(f"({'|'.join(map(re.escape, sorted(self._images, key=len, reverse=True)))})")

    def state(self, request: schema.SystemOneRequest) -> Content:
        instructions = [*self._content(request.instructions), "\n\n"] if request.instructions else []
        return [*instructions, *map(Image, request.images), *self._content(request.state)]

    def question(self, asked: schema.Asked) -> Question:
        text = self._content(asked.instructions or _WITHOUT_INSTRUCTIONS[asked.type])
        if isinstance(asked, schema.ScoreQuestion):
            return Question(text, list(map(self._content, asked.criteria)))
        named = (
            {"yes": asked.criteria.true, "no": asked.criteria.false}
            if isinstance(asked, schema.Noul)
            else asked.criteria
        )
        return Question(text, [self._option(name, meaning) for name, meaning in named.items()])

    def _option(self, name: str, meaning: schema.Described | None) -> Content:
        return [*self._content(name), *([": ", *self._content(meaning)] if meaning else [])]

    def _content(self, value: schema.Described) -> Content:
        text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return [self._images.get(piece, piece) for piece in self._names.split(text)] if self._images else [text]


def _image(name: str, asset: schema.Asset, parts: Mapping[str, bytes]) -> Image:
    if asset.part is not None and asset.part not in parts:
        raise InvalidRequest(f"The asset {name[:60]!r} names a part that the body does not have.", "assets")
    encoded = asset.data_base64 if asset.part is None else base64.b64encode(parts[asset.part]).decode()
    if not encoded:
        raise InvalidRequest(f"The asset {name[:60]!r} has no image. Give it data_base64 or a part.", "assets")
    return Image(f"data:;base64,{encoded}")
