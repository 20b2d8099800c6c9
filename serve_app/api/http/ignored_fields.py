"""Tell the operator, once for each name, which of a request's fields the server does not know."""

import logging
from functools import cache

from pydantic import AliasChoices, BaseModel

from serve_app.conversation import JsonObject

logger = logging.getLogger(__name__)

_MOST_NAMES = 256  # They are the client's text, and could be endless.
_MAX_NAME_LENGTH = 80
_logged: set[str] = set()


def log_ignored(schema: type[BaseModel], body: JsonObject) -> None:
    if schema.model_config.get("extra") == "allow":
        return
    for field, value in body.items():
        if field in _known(schema) or value is None:
            continue
        name = field[:_MAX_NAME_LENGTH]
        if name not in _logged and len(_logged) < _MOST_NAMES:
            _logged.add(name)
            logger.warning("Ignoring the unknown field %r, first seen in a %s.", name, schema.__name__)


@cache
def _known(schema: type[BaseModel]) -> set[object]:
    """Every name under which a client may send one of the schema's fields."""
    names: set[object] = set()
    for name, field in schema.model_fields.items():
        if isinstance(field.validation_alias, AliasChoices):
            names.update(field.validation_alias.choices)
        else:
            names.add(field.validation_alias or name)
    return names
