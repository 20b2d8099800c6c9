"""Values made from the installed SDKs' request types, so that a new release brings its own test cases."""

import types
import typing
from collections import abc
from functools import cache

from typing_extensions import get_type_hints, is_typeddict

_EVERY_VALUE = {"type", "role", "status"}  # Of any other field's literals, the first is enough.
_PLAIN = {int: 1, float: 1.0, bool: False, object: {}}


def marker(field):
    """The value of every string in that field."""
    return f"<{field}>"


@cache
def fields_of(record):
    """Each field's type, and whether it is required."""
    hints = get_type_hints(record)
    marked = get_type_hints(record, include_extras=True)
    return {name: (hint, "Required[" in str(marked[name])[:40]) for name, hint in hints.items()}


def alternatives(hint):
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return [each for branch in typing.get_args(hint) for each in alternatives(branch)]
    return [hint]


def records_in(hint):
    """The TypedDicts that a value may be, or be a list of."""
    for each in alternatives(hint):
        if is_typeddict(each):
            yield each
        elif _is_list(each):
            yield from records_in(typing.get_args(each)[0])


def examples(hint, field="", is_brief=False):
    """Between them they take every branch of every union, and have every optional field but a tool's own."""
    found = []
    for each in alternatives(hint):
        if is_typeddict(each):
            found += _records(each, is_brief)
        elif typing.get_origin(each) is typing.Literal:
            found += typing.get_args(each)[: None if field in _EVERY_VALUE else 1]
        elif _is_list(each):
            found += [[entry] for entry in examples(typing.get_args(each)[0], field, is_brief)]
        elif typing.get_origin(each) in (dict, abc.Mapping):
            found.append({})
        elif each is str:
            found.append(marker(field))
        elif each in _PLAIN:
            found.append(_PLAIN[each])
    return found


def _records(record, is_brief):
    values = {
        name: examples(hint, name, is_brief or name == "definition" or (name == "tools" and _lists_only(hint)))
        for name, (hint, is_required) in fields_of(record).items()
        if is_required or not is_brief
    }
    least = {name: values[name][0] for name, (_, is_required) in fields_of(record).items() if is_required}
    return [least, *(least | {name: each} for name in values for each in values[name][name in least :])]


def _lists_only(hint):
    return all(_is_list(each) or each is type(None) for each in alternatives(hint))


def _is_list(hint):
    origin = typing.get_origin(hint)
    return origin in (list, abc.Iterable, abc.Sequence) or getattr(origin, "__name__", "") == "SequenceNotStr"
