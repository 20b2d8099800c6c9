"""Lark rules that let an object's keys come in any order, each at most once.

Each rule has a parameter, with one bit for each key that has been written.
"""

from typing import NamedTuple

COUNTED_KEYS = 64  # the bits of a Lark rule's parameter


class Member(NamedTuple):
    key: str
    rule: str  # for the key with its value


def in_any_order(name: str, members: list[Member], required: int, uncounted: str | None) -> tuple[str, list[str]]:
    """Returns what stands between the object's braces, and the definitions that this needs.

    The first `required` members must all come. `uncounted` is a rule for members that may come any number of times.
    """
    if not members:
        if uncounted:
            return f'({uncounted} ("," WS? {uncounted})*)?', []
        return "", []

    tail = f"{name}t"  # It follows each member, and either ends the object or leads to another member.
    choices = [f"{member.rule} {tail}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members)]
    end = '""'
    if required:
        end += f" %if is_ones([0:{required}])"
    another = f'"," WS? {name}::_'
    if uncounted:
        choices.append(f"{uncounted} {tail}::_")
    else:  # A comma must not be allowed when no key is left to follow it.
        another += f" %if not(is_ones([0:{len(members)}]))"
    lines = [f"{name}::_ : " + "\n | ".join(choices), f"{tail}::_ : {end}\n | {another}"]
    if required:
        return f"{name}::0x0", lines
    return f"({name}::0x0)?", lines
