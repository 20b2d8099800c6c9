"""Give a value the type that its schema wants, where there is only one way to. A valid value is never changed."""

import json
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from serve_app.conversation import JsonObject
from serve_app.gemma.json_schema.alternatives import item_of, member_of
from serve_app.gemma.parsing.argument_types import Expected, likely_types, type_name
from serve_app.gemma.parsing.arguments import ArgumentReader
from serve_app.gemma.parsing.containers import built
from serve_app.gemma.parsing.readings import Unreadable, only_way
from serve_app.gemma.parsing.scalars import Bare, Place


class _Fit(IntEnum):
    NONE = 0
    CONVERTED = 1
    AS_WRITTEN = 2


class _Result(NamedTuple):
    value: Any
    fit: _Fit


def conformed(value: Any, expected: Expected) -> Any:
    """`value` is as it was read, with `Bare` for what had no quotes."""
    return _Conformer().conform(value, expected).value


class _Conformer:
    def __init__(self) -> None:
        # Without this, a recursive union would take time exponential in the value's depth.
        self._known: dict[tuple[int, Expected], tuple[Any, _Result]] = {}

    def conform(self, value: Any, expected: Expected) -> _Result:
        if (id(value), expected) not in self._known:
            self._known[id(value), expected] = value, self._choose(value, expected)
        return self._known[id(value), expected][1]

    def _choose(self, value: Any, expected: Expected) -> _Result:
        results = [each for option in expected.options for each in self._under(value, option, expected)]
        fit = max((each.fit for each in results), default=_Fit.NONE)
        best = [each for each in results if each.fit == fit]
        if best and (fit == _Fit.AS_WRITTEN or len({json.dumps(each.value) for each in best}) == 1):
            return best[0]
        return _Result(_plain(value), _Fit.NONE)

    def _under(self, value: Any, option: JsonObject, expected: Expected) -> Iterator[_Result]:
        for result in self._by_type(value, option, expected):
            if "enum" not in option or result.value in option["enum"]:
                yield result

    def _by_type(self, value: Any, option: JsonObject, expected: Expected) -> Iterator[_Result]:
        types = likely_types(option)
        written = value.plain if isinstance(value, Bare) else value
        if type_name(written) in types:
            yield self._within(written, option, expected)
        elif written is None:  # It is how the model leaves a value out, whatever the type.
            return
        elif isinstance(value, Bare) and "string" in types:
            yield _Result(value.text, _Fit.CONVERTED)
        elif isinstance(value, Bare) and value.number is not None and "integer" in types:
            is_whole = value.number == value.number.to_integral_value()
            if is_whole or "number" in types:
                yield _Result(int(value.number) if is_whole else float(value.number), _Fit.CONVERTED)
        elif isinstance(value, dict | list) and "string" in types:
            yield _Result(json.dumps(_plain(value), ensure_ascii=False), _Fit.CONVERTED)
        elif isinstance(value, str) and _has_type(inner := _unwrapped(value, expected.part(option)), types):
            for each in self._by_type(inner, option, expected):
                yield _Result(each.value, min(each.fit, _Fit.CONVERTED))
        elif "array" in types and _is_one_item(written):
            item = self.conform(value, expected.part(item_of(option, 0)))
            if item.fit == _Fit.AS_WRITTEN:
                yield _Result([item.value], _Fit.CONVERTED)

    def _within(self, value: Any, option: JsonObject, expected: Expected) -> _Result:
        if isinstance(value, list):
            items = [self.conform(each, expected.part(item_of(option, index))) for index, each in enumerate(value)]
            return _Result([each.value for each in items], min((each.fit for each in items), default=_Fit.AS_WRITTEN))
        if not isinstance(value, dict):
            return _Result(value, _Fit.AS_WRITTEN)
        members = {key: self.conform(each, expected.part(member_of(option, key))) for key, each in value.items()}
        is_whole = value.keys() >= set(option.get("required", ()))
        fit = min((each.fit for each in members.values()), default=_Fit.AS_WRITTEN) if is_whole else _Fit.NONE
        return _Result({key: each.value for key, each in members.items()}, fit)


def _unwrapped(text: str, expected: Expected) -> Any:
    """The value that a string holds in JSON or Python, if any."""
    text = text.strip()
    try:
        readings = ArgumentReader(text, closed=False, max_cost=0).values(0, Place(expected, None, ""), 1)
        return only_way(built(each, mending=False) for each in readings if each.end == len(text))
    except Unreadable:
        return None


def _has_type(value: Any, types: list[str]) -> bool:
    if not isinstance(value, Bare):
        return value is not None and type_name(value) in types
    return type_name(value.plain) in types or (value.number is not None and "integer" in types)


def _is_one_item(value: Any) -> bool:
    """Text with a comma or a bracket may have been meant as several."""
    return not (isinstance(value, list) or (isinstance(value, str) and (not value or set(value) & set(",\n[{"))))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value.plain if isinstance(value, Bare) else value
