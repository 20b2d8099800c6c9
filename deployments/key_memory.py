"""The last good keys of an application's `api_keys_file`, for an ingress that starts while the file is broken."""

from deployments import ray_internals
from serve_app.api.auth.key_digests import FILE_KEYS_JSON, FileKey, read_file_keys


class ClusterKeyMemory:
    def __init__(self, application: str, path: str) -> None:
        self._entry = f"keys/{application}/{path}"

    def recall(self) -> list[FileKey] | None:
        stored = ray_internals.recall(self._entry)
        if not stored:
            return None
        return FILE_KEYS_JSON.validate_json(stored)

    def remember(self, keys: list[FileKey]) -> None:
        ray_internals.remember(self._entry, FILE_KEYS_JSON.dump_json(keys))


def note_deployed_keys(application: str, path: str, is_running: bool) -> None:
    """A new application starts from its file alone, whatever an earlier one of the same name had read."""
    memory = ClusterKeyMemory(application, path)
    last_good = memory.recall() if is_running else None
    memory.remember(read_file_keys(path, last_good))
