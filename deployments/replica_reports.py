"""What each running model replica said of itself when it started.

Serve's controller sends that to every router with the list of replicas, so reading it calls no replica and wakes none.
Ray builds the router itself, so this module's state is the only way from there to the ingress.
"""

from typing import Any

_by_replica: dict[str, dict[str, Any]] = {}


def note_reports(by_replica: dict[str, dict[str, Any]]) -> None:
    global _by_replica
    _by_replica = by_replica


def running_reports() -> dict[str, dict[str, Any]]:
    return _by_replica
