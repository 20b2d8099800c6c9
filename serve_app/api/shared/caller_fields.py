"""The fields that say which model a request is for, whom it is for, and how urgent it is."""

import hashlib
from typing import Any

from serve_app.api.shared.request_model import RequestModel

_FLEX_PRIORITY = 1
_USER_LENGTH = 16  # in hex digits


class CallerFields(RequestModel):
    model: str = ""
    prompt_cache_key: str | None = None
    # Gateways send numbers and objects in these, and none of them changes the reply.
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None
    service_tier: Any = None
    priority: int = 0  # vLLM's. The lower is the more urgent.

    @property
    def is_flex(self) -> bool:
        return isinstance(self.service_tier, str) and self.service_tier.strip().lower() == "flex"

    @property
    def effective_priority(self) -> int:
        if self.is_flex and not self.priority:
            return _FLEX_PRIORITY
        return self.priority

    @property
    def end_user(self) -> str:
        """A digest, since the client's own text may be long, or may name a person."""
        in_metadata = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        given = self.safety_identifier or self.user or in_metadata
        if not given:
            return ""
        return hashlib.sha256(str(given).encode()).hexdigest()[:_USER_LENGTH]
