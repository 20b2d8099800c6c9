"""Fetch from the Hugging Face hub. A file counts as missing only when the hub has said that it is."""

import re
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    _CACHED_NO_EXIST,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    FileMetadataError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

_COMMIT = re.compile("[0-9a-f]{40}")
_PROBE_TIMEOUT_S = 5
_LONGEST_REASON = 200  # characters
_TOKEN = "set HF_TOKEN to a token that may read it"


class HubError(Exception):
    """The message goes on from the repository's name, and says what to do."""


class HubUnreachable(HubError):
    pass


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def is_offline() -> bool:
    return constants.HF_HUB_OFFLINE


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).absolute()


def cached_commit(repo: str, revision: str | None) -> str | None:
    """A download by commit, which is how replicas fetch, notes no branch. So a lone snapshot stands for `main`."""
    if path := cached(repo, "config.json", revision):
        return path.parent.name
    snapshots = list((cache_folder() / f"models--{repo.replace('/', '--')}" / "snapshots").glob("*"))
    if revision is None and len(snapshots) == 1:
        return snapshots[0].name
    return None


def cached(repo: str, name: str, revision: str | None) -> Path | None:
    path = try_to_load_from_cache(repo, name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def download(repo: str, name: str, revision: str | None, patient: bool = True) -> Path | None:
    """Unless `patient`, a hub that cannot be reached is not tried again, which would take half a minute."""
    known_missing = try_to_load_from_cache(repo, name, revision=revision) is _CACHED_NO_EXIST
    if known_missing and is_commit(revision):
        return None
    try:
        if not (patient or cached(repo, name, revision) or answers(repo, name, revision)):
            raise LocalEntryNotFoundError(name)
        return Path(hf_hub_download(repo, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # Each library on the way has errors of its own.
        if known_missing or _is_plain_404(_cause_of(error)):
            return None
        raise _explained(error, name, revision) from None


def size_of(repo: str, name: str, revision: str | None) -> int:
    if path := cached(repo, name, revision):
        return path.stat().st_size
    try:
        return get_hf_file_metadata(hf_hub_url(repo, name, revision=revision)).size or 0
    except Exception as error:
        raise _explained(error, name, revision) from None


def file_names(repo: str, revision: str | None) -> list[str]:
    """Only to word an error better, so it does not fail."""
    try:
        return list_repo_files(repo, revision=revision)
    except Exception:
        return []


def answers(repo: str, name: str, revision: str | None) -> bool:
    """Whether the hub can be reached, even if only to be refused."""
    try:
        get_hf_file_metadata(hf_hub_url(repo, name, revision=revision), timeout=_PROBE_TIMEOUT_S)
    except Exception as error:
        return isinstance(error, HfHubHTTPError)
    return True


def _cause_of(error: Exception) -> BaseException | None:
    """The library reports a refusal or an outage as "not in the cache", and keeps the reason as the cause."""
    if isinstance(error, LocalEntryNotFoundError):
        return error.__cause__
    return error


def _is_plain_404(cause: BaseException | None) -> bool:
    """A mirror may leave out the header in which the hub says what is missing."""
    if not isinstance(cause, HfHubHTTPError):
        return False
    return cause.response.status_code == HTTPStatus.NOT_FOUND and not cause.response.headers.get("X-Error-Code")


def _explained(error: Exception, name: str, revision: str | None) -> HubError:
    cause = _cause_of(error)
    if isinstance(cause, FileMetadataError):
        return HubError(
            f"cannot be fetched: the answer for {name} lacks a header that the hub sends (X-Repo-Commit, ETag or "
            "Content-Length). Have the mirror or proxy pass those on, check HF_ENDPOINT, or name a folder"
        )
    if isinstance(cause, GatedRepoError):
        return HubError(f"is gated. Accept its terms on its hub page, and {_TOKEN}")
    if isinstance(cause, RevisionNotFoundError):
        return HubError(f"has no revision {revision or 'main'}. Name one of its branches, tags or commits")
    if isinstance(cause, RepositoryNotFoundError):
        return HubError(
            f"is not a folder, and the hub has no such repository. Check the name, or if it is private, {_TOKEN}"
        )
    if isinstance(cause, HfHubHTTPError):
        status = cause.response.status_code
        advice = "Try again later, or name a folder"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            advice = f"Check any proxy, and {_TOKEN}"
        return HubError(f"cannot be fetched: the hub answered {status} for {name}. {advice}")
    if isinstance(error, LocalEntryNotFoundError):
        at = f" at revision {revision}" if revision else ""
        why = "HF_HUB_OFFLINE is set" if is_offline() else "the hub cannot be reached"
        return HubUnreachable(
            f"is not a folder, its {name} is not cached{at}, and {why}. Download it, or name a folder"
        )
    reason = str(error).partition("\n")[0][:_LONGEST_REASON]
    return HubError(
        f"cannot be fetched: {name} failed with {type(error).__name__}: {reason}. Try again, or name a folder"
    )
