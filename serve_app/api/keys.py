"""API keys."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers

from serve_app.errors import Unauthorized


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key.encode()) for key in keys]

    def owner(self, headers: Headers) -> str:
        """A name for the request's key that does not reveal it. Empty if keys are off."""
        if not self._digests:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        # Digests are all of one length, and every one is compared, so the time taken tells nothing.
        digests = [_digest(key.strip().encode("latin-1")) for key in offered]
        matches = [known for digest in digests for known in self._digests if hmac.compare_digest(digest, known)]
        if not matches:
            raise Unauthorized("A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
        return matches[0].hex()[:32]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(b"easel owner " + key).digest()
