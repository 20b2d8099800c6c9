"""Give a value the type that its schema wants, where there is only one way to. A valid value is never changed."""

import json
from collections.abc import Iterator
from decimal import Decimal
from enum import IntEnum
from typing import Any, NamedTuple

from serve_app.conversation import JsonObject
from serve_app.gemma.json_schema.keywords import item_of, member_of
from serve_app.gemma.parsing.argument_types import Expected, likely_types, type_name
from serve_app.gemma.parsing.arguments import ArgumentReader
from serve_app.gemma.parsing.bare import Bare
from serve_app.gemma.parsing.containers import built
from serve_app.gemma.parsing.place import Place
from serve_app.gemma.parsing.readings import Unreadable, only_way

_SIGNS_OF_SEVERAL_ITEMS = set(",\n[{")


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
        # Without this, a recursive union would take time exponential in the value's depth. Each value is kept beside
        # its result, so that no other value can get its id.
        self._known: dict[tuple[int, Expected], tuple[Any, _Result]] = {}

    def conform(self, value: Any, expected: Expected) -> _Result:
        key = id(value), expected
        if key not in self._known:
            self._known[key] = value, self._choose(value, expected)
        _, result = self._known[key]
        return result

    def _choose(self, value: Any, expected: Expected) -> _Result:
        """The best fit among the schema's options. Conversions count only if they all give the same value."""
        results = []
        for option in expected.options:
            for result in self._by_type(value, option, expected):
                if "enum" not in option or result.value in option["enum"]:
                    results.append(result)
        fit = max((each.fit for each in results), default=_Fit.NONE)
        best = [each for each in results if each.fit == fit]
        if fit == _Fit.AS_WRITTEN or len({json.dumps(each.value) for each in best}) == 1:
            return best[0]
        return _Result(_plain(value), _Fit.NONE)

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
            yield from _as_number(value.number, types)
        elif isinstance(value, dict | list) and "string" in types:
            yield _Result(json.dumps(_plain(value), ensure_ascii=False), _Fit.CONVERTED)
        else:
            yield from self._unwrapped_or_wrapped(value, option, expected)

    def _unwrapped_or_wrapped(self, value: Any, option: JsonObject, expected: Expected) -> Iterator[_Result]:
        """A string may spell a value of the wanted type. Failing that, a value may stand for a list of one."""
        types = likely_types(option)
        if isinstance(value, str):
            inner = _unwrapped(value, expected.part(option))
            if _has_type(inner, types):
                for each in self._by_type(inner, option, expected):
                    yield _Result(each.value, min(each.fit, _Fit.CONVERTED))
                return
        if "array" in types and _is_one_item(value):
            item = self.conform(value, expected.part(item_of(option, 0)))
            if item.fit == _Fit.AS_WRITTEN:
                yield _Result([item.value], _Fit.CONVERTED)

    def _within(self, value: Any, option: JsonObject, expected: Expected) -> _Result:
        """For a value that has the right type. A list or an object fits only as well as its worst member."""
        if isinstance(value, list):
            items = [self.conform(each, expected.part(item_of(option, index))) for index, each in enumerate(value)]
            fit = min((each.fit for each in items), default=_Fit.AS_WRITTEN)
            return _Result([each.value for each in items], fit)
        if isinstance(value, dict):
            members = {key: self.conform(each, expected.part(member_of(option, key))) for key, each in value.items()}
            fit = min((each.fit for each in members.values()), default=_Fit.AS_WRITTEN)
            if any(key not in value for key in option.get("required", ())):
                fit = _Fit.NONE
            return _Result({key: each.value for key, each in members.items()}, fit)
        return _Result(value, _Fit.AS_WRITTEN)


def _as_number(number: Decimal, types: list[str]) -> Iterator[_Result]:
    if number == number.to_integral_value():
        yield _Result(int(number), _Fit.CONVERTED)
    elif "number" in types:
        yield _Result(float(number), _Fit.CONVERTED)


def _unwrapped(text: str, expected: Expected) -> Any:
    """The value that a string holds in JSON or Python, if any."""
    text = text.strip()
    try:
        reader = ArgumentReader(text, closed=False, max_cost=0)
        readings = reader.values(0, Place(expected, owner=None, closer=""), depth=1)
        return only_way(built(each, mending=False) for each in readings if each.end == len(text))
    except Unreadable:
        return None


def _has_type(value: Any, types: list[str]) -> bool:
    if not isinstance(value, Bare):
        return value is not None and type_name(value) in types
    return type_name(value.plain) in types or (value.number is not None and "integer" in types)


def _is_one_item(value: Any) -> bool:
    """Text with a comma or a bracket may have been meant as several."""
    if isinstance(value, Bare):
        value = value.plain
    if isinstance(value, str):
        return value != "" and _SIGNS_OF_SEVERAL_ITEMS.isdisjoint(value)
    return not isinstance(value, list)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, Bare):
        return value.plain
    return value
