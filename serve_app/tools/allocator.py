"""A model of torch's caching allocator, which takes a GPU's memory in segments and can return only whole ones."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from itertools import count

_MIB = 2**20
_ROUNDING = 512
_SMALL = _MIB  # Tensors of up to this size have a pool of their own.
_SHARED_BELOW = 10 * _MIB  # A larger tensor gets a segment of about its own size.
_SMALL_SEGMENT = 2 * _MIB
_SHARED_SEGMENT = 20 * _MIB
_SEGMENT_SPACING = 2**40  # between the made-up addresses of segments, so that no two overlap


@dataclass(order=True)
class SegmentBlock:
    size: int
    address: int
    is_small: bool = field(compare=False)
    is_free: bool = field(default=False, compare=False)
    before: "SegmentBlock | None" = field(default=None, compare=False, repr=False)  # its neighbours in the segment
    after: "SegmentBlock | None" = field(default=None, compare=False, repr=False)


class CachingAllocator:
    def __init__(self) -> None:
        self._pools: dict[bool, list[SegmentBlock]] = {True: [], False: []}  # the free blocks, smallest first
        self._segment_bytes = 0
        self._addresses = count(step=_SEGMENT_SPACING)

    @property
    def reserved(self) -> int:
        """The bytes that torch would hold after `empty_cache`, which returns each segment that is wholly free."""
        free = self._pools[True] + self._pools[False]
        whole_segments = [block for block in free if not block.before and not block.after]
        return self._segment_bytes - sum(block.size for block in whole_segments)

    def allocate(self, size: int) -> SegmentBlock:
        size = rounded(max(size, 1))
        is_small = size <= _SMALL
        pool = self._pools[is_small]
        best_fit = bisect_left(pool, SegmentBlock(size, 0, is_small))
        block = pool.pop(best_fit) if best_fit < len(pool) else self._new_segment(size)
        block.is_free = False
        spare = block.size - size
        if spare > _SMALL or (is_small and spare):  # A small remainder is of no use to the pool of large tensors.
            self._split(block, size)
        return block

    def free(self, block: SegmentBlock) -> None:
        pool = self._pools[block.is_small]
        if block.after and block.after.is_free:
            del pool[bisect_left(pool, block.after)]
            _absorb_next(block)
        if block.before and block.before.is_free:
            block = block.before
            del pool[bisect_left(pool, block)]
            _absorb_next(block)
        block.is_free = True
        insort(pool, block)

    def _new_segment(self, size: int) -> SegmentBlock:
        if size <= _SMALL:
            segment = _SMALL_SEGMENT
        elif size < _SHARED_BELOW:
            segment = _SHARED_SEGMENT
        else:
            segment = rounded(size, _SMALL_SEGMENT)
        self._segment_bytes += segment
        return SegmentBlock(segment, next(self._addresses), size <= _SMALL)

    def _split(self, block: SegmentBlock, size: int) -> None:
        rest = SegmentBlock(
            block.size - size, block.address + size, block.is_small, is_free=True, before=block, after=block.after
        )
        if block.after:
            block.after.before = rest
        block.size = size
        block.after = rest
        insort(self._pools[block.is_small], rest)


def rounded(size: int, multiple: int = _ROUNDING) -> int:
    """Up to the next multiple."""
    return (size + multiple - 1) // multiple * multiple


def _absorb_next(block: SegmentBlock) -> None:
    assert block.after
    block.size += block.after.size
    block.after = block.after.after
    if block.after:
        block.after.before = block
