"""Easel: a server for DiffusionGemma. `from serve_app import LLM` uses the model without one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serve_app.offline.llm import LLM
    from serve_app.offline.replies import Chunk, Reply, RequestFailed

__all__ = ["LLM", "Chunk", "Reply", "RequestFailed"]


def __getattr__(name: str) -> Any:
    """Imported when first asked for, since torch takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'serve_app' has no attribute {name!r}")
    return getattr(import_module(f"serve_app.offline.{'llm' if name == 'LLM' else 'replies'}"), name)
