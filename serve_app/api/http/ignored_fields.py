"""Tell the operator, once for each name, which of a request's fields the server does not know."""

import logging
from functools import cache

from pydantic import AliasChoices, BaseModel

from serve_app.conversation import JsonObject

logger = logging.getLogger(__name__)

_MOST_NAMES = 256  # They are the client's text, and could be endless.
_logged: set[str] = set()


def log_ignored(schema: type[BaseModel], body: JsonObject) -> None:
    if schema.model_config.get("extra") == "allow":
        return
    for name in (name[:80] for name, value in body.items() if name not in _known(schema) and value is not None):
        if name not in _logged and len(_logged) < _MOST_NAMES:
            _logged.add(name)
            logger.warning("Ignoring the unknown field %r, first seen in a %s.", name, schema.__name__)


@cache
def _known(schema: type[BaseModel]) -> set[object]:
    aliases = [field.validation_alias or name for name, field in schema.model_fields.items()]
    return {name for each in aliases for name in (each.choices if isinstance(each, AliasChoices) else [each])}
