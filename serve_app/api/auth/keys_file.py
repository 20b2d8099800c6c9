"""Read `api_keys_file`. No message quotes it, since any word in it may be a key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from serve_app.errors import StartupError

_NULL = "tag:yaml.org,2002:null"
_FORM = "must map each name to a key, to a list of keys, or to a mapping with `keys`"
_FIELDS = ("keys", "max_requests", "admin")
_MOST_DIGITS = 9


@dataclass(frozen=True)
class Entry:
    keys: list[str]
    max_requests: int | None = None
    is_admin: bool = False


@dataclass(frozen=True)
class KeysFile:
    entries: dict[str, Entry]  # by name
    ends_in_a_key: bool  # with no line break, quote or bracket after it


def read_keys_file(path: str) -> KeysFile:
    root = _read_mapping(path)
    entries: dict[str, Entry] = {}
    name_by_key: dict[str, str] = {}
    ends_in_a_key = False
    for name_node, value in root.value:
        name = _text(name_node)
        if name in entries:
            raise _error("has a name twice. List its keys together", name_node.start_mark)
        fields = _fields(value)
        key_nodes = _key_nodes(fields["keys"])
        keys = [_text(node) for node in key_nodes]
        entries[name] = Entry(keys, _limit(fields.get("max_requests")), _is_on(fields.get("admin")))
        for key in keys:
            if name_by_key.get(key, name) != name:
                raise _error("gives one key to two names", name_node.start_mark)
            name_by_key[key] = name
        ends_in_a_key = any(_is_unended(node, root) for node in key_nodes)
    return KeysFile(entries, ends_in_a_key)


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


def _fields(value: Any) -> dict[str, Any]:
    """An entry that is no mapping is short for its `keys`."""
    if not isinstance(value, yaml.MappingNode):
        return {"keys": value}
    fields = {}
    for name_node, node in value.value:
        name = _text(name_node).lower()
        if name not in _FIELDS:
            raise _error(f"has a field that is not one of {', '.join(_FIELDS)}", name_node.start_mark)
        if name in fields:
            raise _error(f"has {name} twice in one entry", name_node.start_mark)
        fields[name] = node
    if "keys" not in fields:
        raise _error(_FORM, value.start_mark)
    return fields


def _limit(node: Any) -> int | None:
    if node is None or node.tag == _NULL:
        return None
    digits = str(node.value).strip()
    if not (digits.isdecimal() and len(digits) <= _MOST_DIGITS and int(digits)):
        raise _error("needs a whole number above 0 as max_requests. For no limit, leave it out", node.start_mark)
    return int(digits)


def _is_on(node: Any) -> bool:
    if node is None or node.tag == _NULL:
        return False
    switch = SafeConstructor.bool_values.get(str(node.value).strip().lower())
    if switch is None:
        raise _error("needs true or false as admin", node.start_mark)
    return switch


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
