"""Both backends against attention written out in full, over pages in random order with NaN in every other slot."""

from dataclasses import dataclass, replace

import pytest
import torch

from serve_app.engine.kernels.attention import Attention, AttentionMetadata, LayerCache
from serve_app.engine.kernels.rows import widened
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import SIZES, Entry, TileTable
from serve_app.engine.kernels.triton import attention as attention_triton
from serve_app.engine.kernels.triton.attention import TritonAttention
from tests.support.interpreter import DEVICE, needs_fp8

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

    def __init__(
        self, spans, dtype, window=None, page_size=4, heads=4, kv_heads=2, head_dim=16, key_dim=None, rising=0
    ):
        """With `key_dim`, the rest of each key is its value's. With `rising`, later keys score that much more."""
        key_dim = key_dim or head_dim
        is_rotated = torch.arange(head_dim) % (head_dim // 2) < key_dim // 2
        counts = [(span.start + span.length - 1) // page_size + 1 for span in spans]
        page_ids = torch.randperm(sum(counts))
        memory = torch.full((sum(counts), 2, page_size, kv_heads, key_dim + head_dim), torch.nan)
        self.queries = torch.randn(sum(span.length + 2 for span in spans), heads, head_dim).to(dtype) * head_dim**-0.25
        self.rows = []
        expected = []
        seen = []
        bounds = []
        for span, table in zip(spans, page_ids.split(counts), strict=True):
            history = torch.randn(2, span.start + span.length, kv_heads, head_dim)
            history[0, :, :, 0] += torch.linspace(0, rising, history.shape[1])[:, None]
            history[0] = history[0].where(is_rotated, history[1])
            history = history.to(dtype).float()
            stored = torch.cat([history[0][..., is_rotated], history[1]], dim=-1)
            for position in range(span.sees(span.start, window).start, history.shape[1]):
                memory[table[position // page_size], 0, position % page_size] = stored[position]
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
        self.memory = memory.to(DEVICE, dtype)
        self.expected = torch.stack(expected).to(DEVICE)
        self.cache = LayerCache.within(self.memory[:, 0], key_dim)
        self.queries = self.queries.to(DEVICE)

    def check(self, tolerance, target=ONE_SPLIT, tiles=None):
        entries = [Entry(operation, rows) for operation in ("attention", "wide_attention") for rows in SIZES]
        table = TileTable(target, dict.fromkeys(entries, tiles) if tiles else {})
        for backend in (Attention(), TritonAttention(target, table)):
            require_agreement(
                backend.attend(self.queries, self.cache, self.metadata)[self.rows], self.expected, tolerance
            )


@pytest.mark.parametrize("window", [None, 5, 20])
def test_mixed_spans_of_ragged_lengths(dtype, tolerance, window):
    spans = [
        Span(37, 9, canvas=True),
        Span(0, 21),
        Span(30, 1),
        Span(3, 19, image=range(5, 18)),
        Span(1, 1, canvas=True),
    ]
    Batch(spans, dtype, window).check(tolerance, tiles="16x16 w4 s1")


@pytest.mark.parametrize("page_size", [1, 4, 5, 160])
def test_spans_that_start_and_end_around_page_edges(dtype, tolerance, page_size):
    spans = [Span(page_size + shift, min(page_size, 9) + more) for shift in (-1, 0, 1) for more in (0, 1)]
    Batch(spans, dtype, window=page_size + 1, page_size=page_size, kv_heads=1).check(tolerance)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "key_dim"),
    [(4, 2, 256, 256), (8, 1, 512, 128), (8, 1, 512, 512), (3, 1, 24, 24), (3, 1, 24, 6), (2, 2, 8, 8)],
)
def test_the_published_heads_and_odd_ones(dtype, tolerance, heads, kv_heads, head_dim, key_dim):
    spans = [Span(40, 5, canvas=True), Span(2, 4)]
    Batch(spans, dtype, heads=heads, kv_heads=kv_heads, head_dim=head_dim, key_dim=key_dim).check(tolerance)


@pytest.mark.parametrize("multiprocessors", [1, 7])
@pytest.mark.parametrize("rising", [0, 600])
def test_wide_heads_in_two_products_over_several_chunks(dtype, tolerance, monkeypatch, multiprocessors, rising):
    """Scores that rise so far would overflow their weights, unless the chunk were weighed again."""
    monkeypatch.setattr(attention_triton, "_CHUNK", 128)
    spans = [Span(290, 5, canvas=True), Span(2, 4)]
    batch = Batch(spans, dtype, page_size=32, heads=4, kv_heads=1, head_dim=512, key_dim=128, rising=rising)
    batch.check(10 * tolerance if dtype == torch.float32 else tolerance, on_card_of(multiprocessors), "16x64x64 w4 s2")


def on_card_of(multiprocessors):
    return replace(ONE_SPLIT, multiprocessors=multiprocessors)


@pytest.mark.parametrize(("window", "expected"), [(None, [9, 1, 6]), (300, [4, 1, 4])])
def test_keys_are_split_by_each_spans_real_work(dtype, tolerance, window, expected):
    batch = Batch([Span(700, 3, canvas=True), Span(2, 2), Span(510, 4)], dtype, window, page_size=16, kv_heads=1)
    batch.check(tolerance, on_card_of(16), "16x16 w4 s1")
    (plan,) = batch.metadata.plans.values()
    assert plan.span_splits[:6:2].tolist() == expected


@needs_fp8
@pytest.mark.parametrize("format", ["fp8", "both"])
def test_the_merge_rounds_whole_rows_to_fp8(dtype, tolerance, format):
    batch = Batch([Span(37, 9, canvas=True), Span(0, 5)], dtype, heads=6)
    rounded = TritonAttention(ONE_SPLIT).attend(batch.queries, batch.cache, batch.metadata, format)
    expected = batch.expected.flatten(1)
    require_agreement(widened(rounded)[batch.rows], expected, 0.06)
    torch.testing.assert_close(rounded.scales[batch.rows, 0], expected.abs().amax(dim=1) / 448, rtol=0.02, atol=0)
    assert (rounded.plain is not None) == (format == "both")


@pytest.mark.parametrize(("projected_heads", "key_dim"), [(8, 24), (6, 24), (6, 6)])
def test_rotation_and_cache_writes_touch_only_their_slots(dtype, tolerance, projected_heads, key_dim):
    batch = Batch([Span(6, 7), Span(3, 2, canvas=True)], dtype, head_dim=24, key_dim=key_dim)
    qkv = torch.randn(len(batch.queries), projected_heads, 24).to(DEVICE, dtype)
    norms = torch.rand(2, 24, device=DEVICE) + 0.5
    angles = torch.randn(len(qkv), 12, device=DEVICE)
    results = []
    for backend in (Attention(), TritonAttention(ONE_SPLIT)):
        batch.memory.zero_()
        rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
        queries = backend.rotate_and_cache(qkv, norms, rotation, batch.cache, batch.metadata, 4, 1e-6)
        results.append((queries, batch.memory.clone()))
        assert batch.memory.count_nonzero() == 9 * 2 * (key_dim + 24)
    for found, expected in zip(*results, strict=True):
        require_agreement(found, expected, tolerance)


@pytest.mark.parametrize("backend", [Attention(), TritonAttention(ONE_SPLIT)], ids=lambda backend: backend.name)
def test_storing_a_key_and_its_value_once_changes_nothing(backend, dtype, tolerance):
    whole, shared = (Batch([Span(0, 9)], dtype, head_dim=24, key_dim=key_dim) for key_dim in (24, 6))
    qkv = torch.randn(len(whole.queries), 6, 24).to(DEVICE, dtype)
    norms = torch.rand(2, 24, device=DEVICE) + 0.2
    angles = torch.randn(len(qkv), 12, device=DEVICE)
    angles[:, 3:] = 0
    rotation = 0.9 * torch.stack([angles.cos(), angles.sin()], dim=1)
    results = []
    for batch in (shared, whole):
        queries = backend.rotate_and_cache(qkv, norms, rotation, batch.cache, batch.metadata, 4, 1e-6)
        results.append(backend.attend(queries, batch.cache, batch.metadata)[batch.rows])
    require_agreement(*results, tolerance)
