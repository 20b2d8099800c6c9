"""One place that holds files: a folder, a folder of the hub's cache, or a repository on the hub."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from serve_app.checkpoints import hub
from serve_app.errors import StartupError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CACHE_PREFIX = "models--"


@dataclass(frozen=True)
class Repository:
    """`location` is looked up on each use, since nodes differ."""

    location: str
    revision: str | None = None
    setting: str = "model"  # which its errors name
    shown_as: str | None = None  # in its errors, if it is a copy of what the user named

    @property
    def name(self) -> str:
        if not self._path.is_dir():
            return self.location
        name = self._path.absolute().name
        if self._is_cache_folder:
            return name.removeprefix(_CACHE_PREFIX).replace("--", "/")
        return name

    @property
    def folder(self) -> Path | None:
        """None for a repository on the hub."""
        if self._is_cache_folder:
            return self._snapshot()
        if self._path.is_dir():
            if self.revision:
                raise self.error("is a folder, which has no revisions. Unset revision")
            return self._path
        if self._path.suffix.lower() == ".gguf":
            raise self.error("is a GGUF file, which is llama.cpp's format. Name a checkpoint in safetensors")
        if self._path.is_file():
            raise self.error("is a file. Name the folder that holds it")
        if HUB_ID.fullmatch(self.location):
            return None
        raise self.error("is not a folder, nor a hub id of the form owner/name")

    def pinned(self, *names: str) -> "Repository":
        """The same files on any node and any day: an absolute path, and a commit. One of `names` should exist."""
        if folder := self.folder:
            commit = folder.name if self._is_cache_folder else None
            return replace(self, location=str(self._path.absolute()), revision=commit)
        for name in names:
            if path := self.find(name):
                return replace(self, revision=path.parent.name)
        return self

    def as_cached(self) -> "Repository":
        """At the commit that this machine has, if any, so that asking what is here needs no network."""
        if self.folder:
            return self
        commit = hub.cached_commit(self.location, self.revision)
        return replace(self, revision=commit or self.revision)

    def find(self, name: str, presume_missing: bool = False) -> Path | None:
        """With `presume_missing`, a file that is not cached counts as missing if the hub cannot be reached at all."""
        if folder := self.folder:
            path = folder / name
            return path if path.is_file() else None
        try:
            return hub.download(self.location, name, self.revision, patient=not presume_missing)
        except hub.HubError as error:
            if presume_missing and isinstance(error, hub.HubUnreachable):
                return None
            raise self.error(str(error)) from None

    def at_hand(self, name: str) -> Path | None:
        """Without asking the hub."""
        if self.folder:
            return self.find(name)
        return hub.cached(self.location, name, self.revision)

    def size_of(self, name: str) -> int:
        if self.folder:
            path = self.find(name)
            return path.stat().st_size if path else 0
        try:
            return hub.size_of(self.location, name, self.revision)
        except hub.HubError as error:
            raise self.error(str(error)) from None

    def file_names(self) -> list[str]:
        if folder := self.folder:
            return sorted(each.name for each in folder.iterdir())
        return hub.file_names(self.location, self.revision)

    def read_json(self, path: Path | None) -> dict[str, Any]:
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise StartupError(f"{self.setting}: {path.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{self.setting}: {path.name} does not hold a JSON object")
        return content

    def error(self, predicate: str) -> StartupError:
        return StartupError(f"{self.setting}: {self.shown_as or self.location} {predicate}")

    @property
    def _path(self) -> Path:
        return Path(self.location).expanduser()

    @property
    def _is_cache_folder(self) -> bool:
        return (self._path / "snapshots").is_dir() and not (self._path / "config.json").exists()

    def _snapshot(self) -> Path:
        snapshots = {each.name: each for each in (self._path / "snapshots").iterdir() if each.is_dir()}
        reference = self._path / "refs" / (self.revision or "main")
        commit = self.revision
        if reference.is_file():
            commit = reference.read_text("utf-8-sig").strip()
        if commit is None and len(snapshots) == 1:  # A download by commit writes no reference.
            (commit,) = snapshots
        if commit not in snapshots:
            held = ", ".join(sorted(snapshots)) or "none"
            raise self.error(f"has no revision {self.revision or 'main'}. Set revision to one that it holds: {held}")
        return snapshots[commit]
