"""Make a replica load what was deployed, though its folders may have been overwritten since."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from deployments.model_version import ModelVersion
from serve_app.checkpoints.adapter import CONFIG, WEIGHTS, Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.repository import Repository
from serve_app.errors import StartupError

logger = logging.getLogger(__name__)

_CHANGED = "has changed since it was deployed. Put its files back, or deploy the new ones from another folder"


def deployed_checkpoint(version: ModelVersion, copies: Path) -> Checkpoint:
    """An adapter whose folder has changed is taken from this node's `copies`. The model is too large to copy."""
    keep_adapters(version, copies)
    adapters = tuple(_deployed_adapter(each, version, copies) for each in version.checkpoint.adapters)
    checkpoint = replace(version.checkpoint, adapters=adapters)
    checkpoint.check()
    require_unchanged(checkpoint, version)
    return checkpoint


def require_unchanged(checkpoint: Checkpoint, version: ModelVersion) -> None:
    for adapter in checkpoint.adapters:
        if not _is_as_deployed(adapter, version):
            raise adapter.repository.error(_CHANGED)
    if not version.has_the_model_of(checkpoint):
        if checkpoint.config_dir:
            raise checkpoint.repository.error(f"or its config_dir {_CHANGED}")
        raise checkpoint.repository.error(_CHANGED)


def keep_adapters(version: ModelVersion, copies: Path) -> None:
    for adapter in version.checkpoint.adapters:
        copy = copies / version.adapter_digests[adapter.name]
        if copy.exists() or not _is_as_deployed(adapter, version):
            continue
        if folder := adapter.repository.folder:
            _copy(folder, copy)


def _copy(folder: Path, copy: Path) -> None:
    try:
        copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=copy.parent) as unfinished:
            for name in (CONFIG, WEIGHTS):
                shutil.copyfile(folder / name, Path(unfinished, name))
            if Adapter.of("", unfinished).digest() == copy.name:
                Path(unfinished).rename(copy)
    except OSError as error:
        if not copy.exists():  # Another replica may have been quicker.
            logger.warning("No copy of the adapter in %s could be kept: %s.", folder, error.strerror)


def _deployed_adapter(adapter: Adapter, version: ModelVersion, copies: Path) -> Adapter:
    if _is_as_deployed(adapter, version):
        return adapter
    copy = copies / version.adapter_digests[adapter.name]
    if not copy.exists():
        adapter.weights_file()  # It raises a better error if the folder is missing on this node.
        raise adapter.repository.error(_CHANGED)
    logger.warning(
        "The folder of the adapter %s has changed. This replica serves the adapter as it was deployed. "
        "To serve the new one, deploy it from another folder.",
        adapter.name,
    )
    return replace(adapter, repository=Repository(str(copy), setting=adapter.repository.setting))


def _is_as_deployed(adapter: Adapter, version: ModelVersion) -> bool:
    try:
        return adapter.digest() == version.adapter_digests[adapter.name]
    except (StartupError, OSError):
        return False
