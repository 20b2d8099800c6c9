"""Read `api_keys_file`. No message quotes it, since any word in it may be a key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from serve_app.errors import StartupError

_NULL = "tag:yaml.org,2002:null"
_FORM = "must map each name to a key or to a list of keys"


@dataclass(frozen=True)
class KeysFile:
    keys_by_name: dict[str, list[str]]
    ends_in_a_key: bool  # with no line break, quote or bracket after it


def read_keys_file(path: str) -> KeysFile:
    root = _read_mapping(path)
    keys_by_name: dict[str, list[str]] = {}
    name_by_key: dict[str, str] = {}
    ends_in_a_key = False
    for name_node, value in root.value:
        name = _text(name_node)
        if name in keys_by_name:
            raise _error("has a name twice. List its keys together", name_node.start_mark)
        key_nodes = _key_nodes(value)
        keys_by_name[name] = [_text(node) for node in key_nodes]
        for key in keys_by_name[name]:
            if name_by_key.get(key, name) != name:
                raise _error("gives one key to two names", name_node.start_mark)
            name_by_key[key] = name
        ends_in_a_key = any(_is_unended(node, root) for node in key_nodes)
    return KeysFile(keys_by_name, ends_in_a_key)


def _read_mapping(path: str) -> yaml.MappingNode:
    """Nodes are read rather than values, so that a key such as 0123 or `no` stays as it was written."""
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"api_keys_file: {path} cannot be read: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise _error("is not valid YAML", getattr(error, "problem_mark", None)) from None
    except RecursionError:
        raise _error(_FORM) from None
    if root is None:  # An editor may be halfway through saving it.
        raise _error("is empty. To let nobody in, write {}")
    if not isinstance(root, yaml.MappingNode):
        raise _error(f"{_FORM}, as in `ann: KEY`")
    return root


def _key_nodes(value: Any) -> list[Any]:
    """A name may have one key, a list of keys, or none."""
    nodes = value.value if isinstance(value, yaml.SequenceNode) else [value]
    return [node for node in nodes if node.tag != _NULL]


def _is_unended(node: Any, root: Any) -> bool:
    is_quoted = node.style in ('"', "'")
    is_after_a_line_break = node.end_mark.column == 0  # A key that follows | or > takes in its line break.
    return node.end_mark.index == root.end_mark.index and not is_quoted and not is_after_a_line_break


def _text(node: Any) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
        raise _error(_FORM, node.start_mark)
    if not node.value.strip().isprintable():
        raise _error("has a line break or a control character in a name or a key", node.start_mark)
    return node.value.strip()


def _error(predicate: str, mark: Any = None) -> StartupError:
    if mark:
        return StartupError(f"api_keys_file, at line {mark.line + 1}, {predicate}")
    return StartupError(f"api_keys_file {predicate}")
