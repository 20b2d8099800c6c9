"""Both backends against attention written out in full, over pages in random order with NaN in every other slot."""

from dataclasses import dataclass, replace

import pytest
import torch

from serve_app.engine.kernels import attention_triton
from serve_app.engine.kernels.attention import Attention, AttentionMetadata, LayerCache
from serve_app.engine.kernels.attention_triton import Tiles, TritonAttention
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.kernels.target import Target
from tests.support.interpreter import DEVICE

ONE_SPLIT = replace(Target.of([DEVICE]), multiprocessors=1)


@dataclass
class Span:
    start: int
    length: int
    canvas: bool = False
    image: range = range(0)

    def sees(self, position, window):
        first = max((self.start if self.canvas else position) - window + 1, 0) if window else 0
        if position in self.image:
            return range(min(first, self.image.start), self.image.stop)
        return range(first, self.start + self.length if self.canvas else position + 1)


class Batch:
    """Each span is a request of its own. Two rows and one span of padding follow each."""

    def __init__(self, spans, dtype, window=None, page_size=4, heads=4, kv_heads=2, head_dim=16):
        counts = [(span.start + span.length - 1) // page_size + 1 for span in spans]
        page_ids = torch.randperm(sum(counts))
        memory = torch.full((sum(counts), 3, page_size, kv_heads, head_dim), torch.nan)
        self.queries = torch.randn(sum(span.length + 2 for span in spans), heads, head_dim).to(dtype) * head_dim**-0.25
        self.rows, expected, seen, bounds = [], [], [], []
        for span, table in zip(spans, page_ids.split(counts), strict=True):
            history = torch.randn(2, span.start + span.length, kv_heads, head_dim).to(dtype).float()
            for position in range(span.sees(span.start, window).start, history.shape[1]):
                memory[table[position // page_size], :2, position % page_size] = history[:, position]
            bounds += [(len(seen), span.length, sum(counts[: len(bounds) // 2])), (0, 0, 0)]
            for position in range(span.start, span.start + span.length):
                visible = span.sees(position, window)
                keys, values = history[:, visible.start : visible.stop].repeat_interleave(heads // kv_heads, dim=2)
                weights = torch.einsum("hd,khd->hk", self.queries[len(seen)].float(), keys).softmax(dim=-1)
                expected.append(torch.einsum("hk,khd->hd", weights, values))
                self.rows.append(len(seen))
                seen.append(
                    (table[position // page_size] * page_size + position % page_size, visible.start, visible.stop)
                )
            seen += [(-1, 0, 0)] * 2
        fields = *torch.tensor(seen).T, *torch.tensor(bounds).T, page_ids
        self.metadata = AttentionMetadata(*(each.to(DEVICE, torch.int32).contiguous() for each in fields))
        self.memory, self.expected = memory.to(DEVICE, dtype), torch.stack(expected).to(DEVICE)
        self.cache, self.queries = LayerCache(self.memory[:, 0], self.memory[:, 1]), self.queries.to(DEVICE)

    def check(self, tolerance, target=ONE_SPLIT):
        for backend in (Attention(), TritonAttention(target)):
            require_agreement(
                backend.attend(self.queries, self.cache, self.metadata)[self.rows], self.expected, tolerance
            )


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(attention_triton, "choose_tiles", lambda target, head_bytes: Tiles(16, 16, 4, 1))


@pytest.mark.parametrize("window", [None, 5, 20])
def test_mixed_spans_of_ragged_lengths(small_tiles, dtype, tolerance, window):
    spans = [
        Span(37, 9, canvas=True),
        Span(0, 21),
        Span(30, 1),
        Span(3, 19, image=range(5, 18)),
        Span(1, 1, canvas=True),
    ]
    Batch(spans, dtype, window).check(tolerance)


@pytest.mark.parametrize("page_size", [1, 4, 5, 160])
def test_spans_that_start_and_end_around_page_edges(dtype, tolerance, page_size):
    spans = [Span(page_size + shift, min(page_size, 9) + more) for shift in (-1, 0, 1) for more in (0, 1)]
    Batch(spans, dtype, window=page_size + 1, page_size=page_size, kv_heads=1).check(tolerance)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 2, 256), (8, 1, 512), (3, 1, 24), (2, 2, 8)])
def test_the_published_heads_and_odd_ones(dtype, tolerance, heads, kv_heads, head_dim):
    spans = [Span(40, 5, canvas=True), Span(2, 4)]
    target = replace(ONE_SPLIT, shared_memory=min(ONE_SPLIT.shared_memory, 227 * 1024))
    Batch(spans, dtype, heads=heads, kv_heads=kv_heads, head_dim=head_dim).check(tolerance, target)


@pytest.mark.parametrize("window", [None, 300])
def test_long_keys_are_split_and_short_ones_leave_parts_empty(dtype, tolerance, window, monkeypatch):
    merge, splits = attention_triton._merged, []
    monkeypatch.setattr(
        attention_triton, "_merged", lambda parts, sums: splits.append(len(parts)) or merge(parts, sums)
    )
    spans = [Span(700, 3, canvas=True), Span(2, 2), Span(510, 4)]
    Batch(spans, dtype, window, page_size=16, kv_heads=1).check(tolerance, replace(ONE_SPLIT, multiprocessors=4))
    assert splits[0] > 1


@pytest.mark.parametrize("values_are_keys", [False, True])
def test_rotation_and_cache_writes_touch_only_their_slots(dtype, tolerance, values_are_keys):
    batch = Batch([Span(6, 7), Span(3, 2, canvas=True)], dtype, head_dim=24)
    qkv = torch.randn(len(batch.queries), 6 if values_are_keys else 8, 24).to(DEVICE, dtype)
    norms, angles = torch.rand(2, 24, device=DEVICE) + 0.5, torch.randn(len(qkv), 12, device=DEVICE)
    results = []
    for backend in (Attention(), TritonAttention(ONE_SPLIT)):
        batch.memory.zero_()
        rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
        queries = backend.rotate_and_cache(qkv, norms, rotation, batch.cache, batch.metadata, 4, 1e-6)
        results.append((queries, batch.memory.clone()))
        assert batch.memory.count_nonzero() == 9 * 2 * 2 * 24
    for found, expected in zip(*results, strict=True):
        require_agreement(found, expected, tolerance)
