import dataclasses

import pytest
import torch

from regraft.kernels import operations as ops
from tests.kernels.triton.harness import DEVICE, REFERENCE, assert_near, far_apart, filled_pages, noise, own_kernels


@dataclasses.dataclass(frozen=True)
class Case:
    query_heads: int = 4
    heads: int = 2
    key_dim: int = 16
    value_dim: int = 16
    page_size: int = 16
    mask_spec: ops.MaskSpec = dataclasses.field(default_factory=ops.MaskSpec)
    scale: float = 0.3
    softcap: float = 0.0
    sinks: bool = False
    reach: int = 0  # of a bias by distance
    ahead: tuple = ()  # how many later tokens the first rows see
    dtype: torch.dtype = torch.float32
    spans: tuple = ((0, 1), (59, 37), (150, 1))  # the position and length of each request

    def run(self, backend, allocate=None, spoil=False):
        sizes, rows = (self.page_size, self.heads, self.key_dim, self.value_dim), sum(n for _, n in self.spans)
        pages = filled_pages(self.spans, sizes, self.dtype, self.mask_spec, allocate)
        widths = [self.query_heads * self.key_dim, self.heads * self.key_dim, self.heads * self.value_dim]
        parts = noise(rows, sum(widths), dtype=self.dtype).split(widths, 1)  # strided, as from one projection
        queries, keys, values = (
            parts[0].unflatten(1, (-1, self.key_dim)),
            *(x.unflatten(1, (self.heads, -1)) for x in parts[1:]),
        )
        if spoil:
            keys[0] = torch.nan
        backend.run(ops.CacheWrite(pages), keys, values)
        scoring = ops.Scoring(self.scale, self.softcap, 3 * noise(self.query_heads) if self.sinks else None)
        bias = noise(self.query_heads, 2 * self.reach + 1) if self.reach else None
        ahead = [torch.tensor([*self.ahead, *[0.0] * rows][:rows], device=DEVICE)] if self.ahead else []
        if self.mask_spec.cross:  # the keys so far serve as the source
            segments = [each._replace(source_length=each.position + 1) for each in pages.batch.segments]
            pages.batch.fill(segments, [[[], table.tolist()] for table in pages.batch.page_tables[1]])
        return backend.run(ops.PagedAttention(pages, scoring, self.mask_spec, bias), queries, *ahead), pages.data


WHOLE = ((0, 70), (0, 1), (0, 2))
CASES = {
    "mixed": Case(),
    "odd sizes": Case(6, 2, 7, 21, page_size=5),
    "one head each": Case(2, 2, 80, 80, scale=0.1, dtype=torch.float16),
    "bfloat16": Case(3, 1, 64, 64, scale=0.125, dtype=torch.bfloat16, spans=((5, 50), (70, 1))),
    "heads of 256": Case(2, 1, 256, 256, scale=0.06, dtype=torch.float16, spans=((30, 20), (40, 1))),
    "latent": Case(19, 1, 576, 512, scale=0.04, spans=((17, 2), (20, 1))),
    "split decodes": Case(3, 1, sinks=True, spans=((700, 1),)),
    "split beside short": Case(2, 1, page_size=24, spans=((3, 1), (4, 3), (1100, 1))),
    "long prompt": Case(2, 1, dtype=torch.float16, spans=((200, 150), (0, 300))),
    "long window": Case(2, 1, mask_spec=ops.MaskSpec(window=290), spans=((400, 70),)),
    "window": Case(mask_spec=ops.MaskSpec(window=19)),
    "window of one": Case(2, 1, mask_spec=ops.MaskSpec(window=1), page_size=1),
    "window over splits": Case(1, 1, mask_spec=ops.MaskSpec(window=270), spans=((600, 1),)),
    "window and chunk": Case(2, 1, mask_spec=ops.MaskSpec(window=10, chunk=24), page_size=5),
    "softcap and sinks": Case(softcap=1.5, sinks=True),
    "sharp and negative": Case(2, 1, scale=-4.0),
    "bias": Case(2, 1, reach=9),
    "spans that see ahead": Case(2, 1, ahead=(0, 0, 3, 2, 1, 0, *range(30, 0, -1))),
    "cross": Case(2, 1, mask_spec=ops.CROSS),
    "bidirectional": Case(2, 1, mask_spec=ops.MaskSpec(causal=False), spans=WHOLE),
    "bidirectional window and chunk": Case(2, 1, mask_spec=ops.MaskSpec(5, 24, causal=False), spans=WHOLE),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_write_and_attend(case):
    (out, pages), (expected, expected_pages) = case.run(own_kernels()), case.run(REFERENCE)
    torch.testing.assert_close(pages, expected_pages, rtol=0, atol=0, equal_nan=True)
    assert_near(out, expected)


@pytest.mark.parametrize(("query_heads", "sinks"), [(4, False), (48, True)])
def test_a_shared_prefix_is_read_once_for_each_run_of_requests(query_heads, sinks, monkeypatch):
    monkeypatch.setattr("regraft.kernels.batch.LEAST_SAVED", 1)
    spans = [(300, 1), (290, 1), (330, 1), (300, 1), (140, 3), (200, 1), (150, 1), (170, 1), (3, 1)]
    pages = filled_pages(spans, (16, 2, 16, 16))
    tables, batch = pages.batch.page_tables[1], pages.batch
    tables[1:4, :18], tables[5:8, :8] = tables[0, :18], tables[4, :8]
    batch.fill(batch.segments, [[[], table.tolist()] for table in tables])
    queries, keys = noise(11, query_heads, 16), noise(11, 2, 16)
    REFERENCE.run(ops.CacheWrite(pages), keys, keys)
    batch.page_tables[0] = -1
    batch.share_prefixes(16)
    assert batch.on_device(DEVICE).sharing[1, [0, 4, 7, 8]].tolist() == [[0, 4, 288], [4, 1, 0], [5, 3, 128], [8, 1, 0]]
    op = ops.PagedAttention(pages, ops.Scoring(0.3, 0, noise(query_heads) if sinks else None), ops.MaskSpec())
    expected = REFERENCE.run(op, queries)
    tables[1:4, :18], tables[6:8, :8] = 0, 0  # a page of NaN, for whoever reads the prefix again
    batch._uploaded = False
    assert_near(own_kernels().run(op, queries), expected)


def test_pages_of_fp8():
    pages = filled_pages([(20, 5), (70, 1)], (16, 2, 32, 32), torch.bfloat16)
    own, plain = (dataclasses.replace(pages, data=pages.data.to(torch.float8_e4m3fn)) for _ in range(2))
    queries, keys, values = noise(6, 4, 32, dtype=torch.bfloat16), *noise(2, 6, 2, 32, dtype=torch.bfloat16, seed=1)
    values[0, 0, 0] = 1000
    own_kernels().run(ops.CacheWrite(own), keys, values), REFERENCE.run(ops.CacheWrite(plain), keys, values)
    assert_near(own.data.float().nan_to_num(7), plain.data.float().nan_to_num(7), 1e-6)
    op = ops.PagedAttention(own, ops.Scoring(0.2), ops.MaskSpec())
    assert_near(own_kernels().run(op, queries), REFERENCE.run(op, queries))


def test_more_requests_than_one_search_reads(monkeypatch):
    import triton.language as tl

    from regraft.kernels.triton import common

    spans = ((3, 1), (0, 2)) * 140
    if DEVICE.type == "cpu":  # the interpreter is slow, and does not mind a constant that changes
        spans = spans[:7]
        monkeypatch.setattr(common, "SEARCH_BLOCK", tl.constexpr(2))
    case = Case(1, 1, spans=spans)
    assert_near(case.run(own_kernels())[0], case.run(REFERENCE)[0])


@pytest.mark.parametrize("length", [1, 3])
def test_a_nan_stays_in_its_request(length):
    case = Case(1, 1, spans=((0, length), (4, 2), (4, 1)))
    out = case.run(own_kernels(), spoil=True)[0]
    assert out[:length].isnan().all()
    assert_near(out[length:], case.run(REFERENCE)[0][length:])


def test_pages_past_two_to_the_31_elements():
    case = Case(2, 1, dtype=torch.float16, spans=((20, 5), (33, 1)))
    assert_near(case.run(own_kernels(), far_apart)[0], case.run(REFERENCE)[0])


def test_rows_that_do_not_fit_are_refused():
    write = ops.CacheWrite(filled_pages([(0, 3)], (16, 2, 8, 8)))
    with pytest.raises(ValueError, match="got 2 rows in a step of 3"):
        own_kernels().run(write, noise(2, 2, 8), noise(2, 2, 8))
    with pytest.raises(ValueError, match=r"shape \(2, 8\), and got \(2, 9\)"):
        own_kernels().run(write, noise(3, 2, 9), noise(3, 2, 8))


def plain_inputs(batch, heads, key_heads, tokens, length, key_dim, value_dim, dtype=torch.float32):
    """With the strides that transformers gives them."""
    shapes = (tokens, heads, key_dim), (length, key_heads, key_dim), (length, key_heads, value_dim)
    return [noise(batch, *shape, dtype=dtype, seed=seed).transpose(1, 2) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("sizes", "causal", "softcap", "sinks", "dtype"),
    [
        ((1, 1, 1, 1, 1, 1, 1), False, 0, False, torch.float32),
        ((2, 6, 2, 45, 45, 7, 21), True, 0, False, torch.float32),
        ((2, 4, 1, 1, 131, 33, 70), False, 1.5, False, torch.float16),
        ((1, 2, 2, 40, 17, 80, 80), True, 0, True, torch.bfloat16),
        ((1, 2, 1, 9, 100, 24, 24), True, 1.5, True, torch.float32),
    ],
)
def test_plain_attention(sizes, causal, softcap, sinks, dtype):
    arguments = (
        *plain_inputs(*sizes, dtype),
        None,
        ops.Scoring(0.2, softcap, noise(sizes[1]) if sinks else None),
        causal,
    )
    assert_near(own_kernels().plain_attention(*arguments), REFERENCE.plain_attention(*arguments))


@pytest.mark.parametrize(
    ("kind", "leading"), [("boolean", (2, 1)), ("least", (1, 1)), ("infinite", (2, 4)), ("bias", (1, 4))]
)
def test_plain_attention_with_masks(kind, leading):
    bias = noise(*leading, 5, 100)
    visible = bias > 0
    visible[0, ..., :70] = False  # left padding that hides a whole block
    hidden = {"least": torch.finfo(torch.float32).min, "infinite": -torch.inf}
    mask = torch.where(visible, 0, hidden[kind]) if kind in hidden else {"boolean": visible, "bias": bias}[kind]
    arguments = *plain_inputs(2, 4, 2, 5, 100, 24, 24), mask, ops.Scoring(0.2), False
    assert_near(own_kernels().plain_attention(*arguments), REFERENCE.plain_attention(*arguments))


def test_a_plain_query_that_sees_nothing_gives_zeros():
    mask = torch.zeros(1, 1, 3, 20, dtype=torch.bool, device=DEVICE)
    assert not own_kernels().plain_attention(*plain_inputs(1, 1, 1, 3, 20, 8, 8), mask, ops.Scoring(1.0), False).any()
