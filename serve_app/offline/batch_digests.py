"""What a batch's answer depends on. Output files hold these digests, so a change here makes them all run again."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from serve_app.conversation import JsonObject
from serve_app.offline.batch_input import Line


@dataclass(frozen=True)
class ModelDigests:
    base: str  # of its files, wherever they are, and of the settings that change answers
    adapters: Mapping[str, str]  # by name

    def of_line(self, line: Line) -> str:
        """Of the request and of the model that answers it. Another row's adapter makes no difference."""
        named = str(line.body.get("model", "")).strip().casefold()
        names = named, named.rpartition(":")[0]  # It may end in a suffix, such as :causal.
        adapters = sorted(digest for name, digest in self.adapters.items() if name.casefold() in names)
        body = json.loads(json.dumps(line.body), object_hook=_with_property_order)
        described = json.dumps([self.base, adapters, line.url, body], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:32]


def _with_property_order(value: JsonObject) -> dict[str, Any]:
    """The order of keys matters only for a schema's properties, which the model writes in that order."""
    properties = value.get("properties")
    return value | {"order of properties": list(properties)} if isinstance(properties, dict) else value
