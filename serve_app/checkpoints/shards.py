"""Which files hold a checkpoint's tensors. Shards that an older download left in its folder do not count."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError, safe_open

from serve_app.checkpoints.repository import Repository

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
USE_THE_ORIGINAL = "Name the checkpoint that it was made from, with quantization: nvfp4 for a small card"
_PARALLEL_DOWNLOADS = 8
_LFS_POINTER = b"version https://git-lfs"


def shard_names(repository: Repository) -> list[str]:
    """Downloads the index, and no shard."""
    if index := _weight_map(repository):
        return sorted(set(index.values()))
    if not repository.folder or repository.find(SINGLE_FILE):
        return [SINGLE_FILE]
    return [
        name
        for name in repository.file_names()
        if name.endswith(".safetensors") and not name.startswith(("adapter_", "."))
    ]


def locate_tensors(repository: Repository) -> dict[str, Path]:
    """Each tensor's file. Downloads the shards, and raises unless they are all there and whole."""
    names = shard_names(repository)
    index = _weight_map(repository)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        paths = dict(zip(names, pool.map(repository.find, names), strict=True))
    if not index and not any(paths.values()):
        raise repository.error(f"has no .safetensors weights. {foreign_weights(repository) or 'Download them'}")
    located: dict[str, Path] = {}
    for name, path in paths.items():
        if path is None:
            raise repository.error(f"has no {name}, which its index lists. Download it again")
        for tensor in tensor_names(repository, path):
            if tensor in located and not index:
                raise repository.error(f"has {tensor} in {located[tensor].name} and in {name}. Remove the older file")
            if not index or index.get(tensor) == name:
                located[tensor] = path
    if missing := index.keys() - located.keys():
        tensor = min(missing)
        raise repository.error(
            f"has no tensor {tensor} in {index[tensor]}, where its index puts it. Download both again"
        )
    _require_an_encoder(repository, located)
    return located


def check_index(repository: Repository) -> None:
    """What can be told without downloading a shard."""
    _require_an_encoder(repository, _weight_map(repository))


def _require_an_encoder(repository: Repository, names: Collection[str]) -> None:
    """The encoder shares the decoder's matrices, but has scalars of its own and the vision tower."""
    parts = {part for name in names for part in name.split(".")}
    if "layers" in parts and "encoder" not in parts:
        raise repository.error(
            "holds only the decoder, as NeMo exports a full fine-tune. The encoder's layer scalars and the vision "
            "tower are missing: load the base with transformers, copy these weights into its decoder, and save that"
        )


def tensor_names(repository: Repository, path: Path) -> list[str]:
    """Reads only the header, and checks the file's length against it."""
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            metadata = file.metadata() or {}
    except OSError as error:
        raise repository.error(f"has a {path.name} that cannot be read: {error}") from None
    except SafetensorError:
        with path.open("rb") as damaged:
            if damaged.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise repository.error(f"has only a Git LFS pointer for {path.name}. Run git lfs pull") from None
        raise repository.error(
            f"has a {path.name} that is cut off or damaged. Delete it and download it again"
        ) from None
    if metadata.get("format") == "mlx":
        raise repository.error(f"has MLX weights. {USE_THE_ORIGINAL}")
    return names


def stored_bytes(repository: Repository) -> int:
    if _weight_map(repository):
        metadata = _index(repository).get("metadata") or {}
        total = metadata.get("total_size")
        if isinstance(total, int):
            return total
    return sum(map(repository.size_of, shard_names(repository)))


def cached_bytes(repository: Repository) -> int:
    """Of the shards that are here already. It does not ask the hub."""
    if not (repository.at_hand(INDEX) or repository.at_hand(SINGLE_FILE)):
        return 0
    return sum(path.stat().st_size for path in map(repository.at_hand, shard_names(repository)) if path)


def is_downloaded(repository: Repository) -> bool:
    has_list = repository.at_hand(INDEX) or repository.at_hand(SINGLE_FILE)
    return bool(has_list) and all(map(repository.at_hand, shard_names(repository)))


def foreign_weights(repository: Repository) -> str | None:
    """What to say of weights in another program's format, if it has any."""
    suffixes = {Path(name).suffix.lower() for name in repository.file_names()}
    if ".gguf" in suffixes:
        return f"Its weights are GGUF, which is llama.cpp's format. {USE_THE_ORIGINAL}"
    if ".bin" in suffixes:
        return "Convert its .bin files with transformers' save_pretrained"
    return None


def _index(repository: Repository) -> dict:
    return repository.read_json(repository.find(INDEX, presume_missing=bool(repository.at_hand(SINGLE_FILE))))


def _weight_map(repository: Repository) -> dict[str, str]:
    index = _index(repository)
    if not index:
        return {}
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise repository.error(f"has a {INDEX} without a weight_map of file names. Download it again")
    # One file that was saved over a sharded checkpoint leaves the old index behind. transformers takes the file too.
    if repository.folder and repository.find(SINGLE_FILE) and SINGLE_FILE not in weight_map.values():
        return {}
    return weight_map
