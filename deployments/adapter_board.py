"""Where `easel adapters` posts the adapters that a server should have, and where each replica says what it has done.

The board is in the cluster's own store, so it outlasts any replica, and Serve's controller too.
"""

from dataclasses import dataclass, field

from pydantic import TypeAdapter

from deployments import ray_internals
from deployments.model_version import ModelVersion
from serve_app.checkpoints.adapter_set import AdapterSet

POLL_S = 0.25


@dataclass(frozen=True)
class Notice:
    revision: int
    adapters: AdapterSet


@dataclass(frozen=True)
class Receipt:
    """A replica has acted on that revision. Adapters go by their keys."""

    revision: int
    in_use: list[str] = field(default_factory=list)  # by an ingress's open requests
    problems: dict[str, str] = field(default_factory=dict)  # of those that a model replica could not load
    warnings: dict[str, str] = field(default_factory=dict)


_NOTICE = TypeAdapter(Notice)
_RECEIPT = TypeAdapter(Receipt)


class AdapterBoard:
    def __init__(self, lifetime: str, version: ModelVersion) -> None:
        """Another model, or an application that was deleted and deployed again, starts with a board of its own."""
        self.name = f"adapters/{lifetime}/{version.fingerprint}"
        self._deployed = AdapterSet.of(version.checkpoint.adapters)

    def read(self) -> Notice:
        stored = ray_internals.recall(self.name)
        return _NOTICE.validate_json(stored) if stored else Notice(0, self._deployed)

    def post(self, adapters: AdapterSet) -> Notice:
        notice = Notice(self.read().revision + 1, adapters)
        ray_internals.remember(self.name, _NOTICE.dump_json(notice))
        return notice

    def acknowledge(self, replica: str, receipt: Receipt) -> None:
        ray_internals.remember(f"{self.name}/{replica}", _RECEIPT.dump_json(receipt))

    def receipt_of(self, replica: str) -> Receipt | None:
        stored = ray_internals.recall(f"{self.name}/{replica}")
        return _RECEIPT.validate_json(stored) if stored else None
