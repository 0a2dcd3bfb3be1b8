"""The GPU's kernels at sizes that only it runs quickly: those that reach its large tiles and its clusters."""

import functools

import numpy as np
import pytest

import castiron
from tests.support.devices import needs_gpu, oracle, relative_error
from tests.support.graphs.building import i64, model, normal
from tests.support.graphs.kernels import (
    attention,
    attention_with_a_stored_bias,
    attention_with_grouped_heads,
    convolution,
    dense_layer,
)

pytestmark = needs_gpu

# Queries, keys, and where each sequence's padding ends.
LONG = ((2, 1100, [0, 1099]), (330, 700, [500]), (513, 513, [0, 200] * 10), (1500, 1500, [0] * 4))
LOWEST = float(np.finfo(np.float32).min)
FEW_ROWS = (1, 2, 5, 8, 9, 16, 17)
# Batch, queries and keys.
GROUPED = ((2, 1, 3000), (9, 200, 530))


def long_reduction(operator, shape):
    m = model(f"g (float[A,B,C] x) => (float[?,?,?] y) {{ y = {operator}(x) }}", opset=13)
    return m, [{"x": normal(7)(*shape) + 1}]


def of_free_sizes(nodes, *shapes):
    """No size is known to be even, so no access is a vector."""
    m = model(f"g (float[A,B,C] x) => (float[?,?,?] y) {{ {nodes} }}")
    return m, [{"x": normal(7)(*shape)} for shape in shapes]


def pool_over_pixels(*sizes):
    m = model("g (float[N,P,72] x) => (float[N,1,72] y) { y = ReduceMean<axes=[1]>(x) }", opset=13)
    return m, [{"x": normal(7)(*size, 72) + 1} for size in sizes]


def transposed_pairs(*shapes):
    text = """g (float[A,B,C,2] x) => (float[A,C,?] y) {
        moved = Transpose<perm=[0,2,1,3]>(x)  y = Reshape(moved, shape) }"""
    return model(text, shape=i64([0, 0, -1])), [{"x": normal(7)(*shape, 2)} for shape in shapes]


def warp(channels, *sizes):
    """`sizes` are the batch, the channels and the result's height and width."""
    m = model(f"""g (float[N,{channels},9,11] x, float[N,H,W,2] grid) => (float[N,?,H,W] y) {{
        y = GridSample(x, grid) }}""")
    steps = np.random.default_rng(0).integers  # of sizes that halves hold exactly
    return m, [
        {"x": normal(7)(n, c, 9, 11), "grid": steps(-20, 20, (n, h, w, 2)).astype(np.float32) / 16}
        for n, c, h, w in sizes
    ]


def warp_of_a_photograph():
    """The three channels are neighbours in the image and in the mean, but no vector has that size."""
    text = """g (float[N,9,11,3] x, float[N,H,W,2] grid) => (float[N,3,H,W] y) {
        planes = Transpose<perm=[0,3,1,2]>(x)  warped = GridSample(planes, grid)  y = Sub(warped, mean) }"""
    [feed] = warp(3, (2, 3, 17, 70))[1]
    return model(text, mean=normal(1)(1, 3, 1, 1)), [feed | {"x": normal(7)(2, 9, 11, 3)}]


RAGGED = ((1, 1, 1), (2, 3, 5), (3, 1001, 3), (2, 3, 1001), (2, 131, 70))

LARGE = {
    "map_of_free_sizes": (of_free_sizes, "t = Trilu(x)  y = Tanh(t)", *RAGGED),
    "transpose_of_free_sizes": (of_free_sizes, "y = Transpose<perm=[0,2,1]>(x)", *RAGGED),
    "transpose_of_pairs": (transposed_pairs, *RAGGED),
    "warp_of_any_channels": (warp, "C", (1, 1, 1, 1), (2, 5, 17, 70), (1, 19, 3, 301)),
    "warp_of_three_channels": (warp, 3, (2, 3, 17, 70)),
    "warp_of_a_photograph": (warp_of_a_photograph,),
    "warp_of_aligned_channels": (warp, 16, (2, 16, 17, 70)),
    "rows_of_every_length": (
        of_free_sizes,
        "y = Softmax<axis=2>(x)",
        *((1, 3000, n) for n in (1, 63, 511, 513, 1100)),
    ),
    "stem": (convolution, 3, 16, (7, 7), "pads=[3,3,3,3], strides=[2,2]", ((1, (1, 1)), (5, (131, 90)))),
    "depthwise_in_slabs": (
        convolution,
        144,
        144,
        (5, 5),
        "group=144, pads=[2,2,2,2]",
        ((1, (3, 2)), (11, (29, 27))),
    ),
    "depthwise_in_sevens": (
        convolution,
        336,
        336,
        (5, 5),
        "group=336, pads=[2,2,2,2]",
        ((12, (13, 13)), (9, (11, 21))),
    ),
    "many_long_rows": (long_reduction, "LogSoftmax<axis=2>", (1, 300, 20011)),
    "long_filter": (convolution, 1, 1, (1, 129), "pads=[0,3,0,0]", ((1, (1, 126)), (3, (2, 5001)))),
    "depthwise_volume": (convolution, 5, 5, (3, 3, 3), "group=5, pads=[1,1,1,1,1,1]", ((2, (4, 9, 71)),)),
    "channel_multiplier": (convolution, 8, 24, (3, 2), "group=8, strides=[1,2]", ((3, (17, 30)),)),
    "sum_of_rows": (long_reduction, "ReduceMean<axes=[2]>", (1, 3, 100003)),
    "sum_of_columns": (long_reduction, "ReduceMean<axes=[1]>", (3, 12545, 37)),
    "pool_of_large_images": (pool_over_pixels, (5, 20011), (33, 1601), (33, 3301), (60, 1601)),
    "softmax_of_rows": (long_reduction, "Softmax<axis=2>", (2, 1, 50257)),
    "softmax_of_columns": (long_reduction, "Softmax<axis=1>", (1, 3001, 5)),
    "dense_shallow": (dense_layer, 72, 200, "Relu", (70000,)),
    "dense_wide": (dense_layer, 512, 2304, "Tanh", (700, 4000, 6300)),
    "dense_deep": (dense_layer, 3072, 768, "Identity", (1, 197, 4096, 6304)),
    "few_rows": (dense_layer, 2048, 3001, "Relu", FEW_ROWS),
    "few_rows_deep": (dense_layer, 14336, 300, "Identity", FEW_ROWS),
    "few_rows_wide": (dense_layer, 584, 20011, "Tanh", FEW_ROWS),
    "dense_ragged": (dense_layer, 512, 4099, "Identity", (2100,)),
    "dense_half_aligned": (dense_layer, 184, 540, "Tanh", (20, 333, 16400)),
    "dense_split": (dense_layer, 6144, 1536, "Relu", (250, 520, 1280)),
    "long_depthwise": (
        convolution,
        64,
        64,
        (1, 31),
        "group=64, pads=[0,30,0,0]",
        ((1, (1, 9)), (9, (2, 1001))),
    ),
    "large_depthwise": (
        convolution,
        16,
        16,
        (19, 19),
        "group=16, pads=[9,9,9,9]",
        ((1, (5, 9)), (9, (70, 71))),
    ),
    "dilated_depthwise": (
        convolution,
        32,
        32,
        (3, 7),
        "group=32, dilations=[2,40]",
        ((1, (5, 241)), (9, (30, 351))),
    ),
    "dense_in_bands": (dense_layer, 8192, 1408, "Relu", (1300, 1500)),
    "convolution": (convolution, 128, 256, (3, 3), "pads=[1,1,1,1]", ((1, (14, 14)), (33, (28, 27)))),
    "narrow": (convolution, 96, 32, (3, 3), "pads=[1,1,1,1]", ((1, (9, 1)), (2, (200, 131)))),
    "narrow_dilated": (convolution, 64, 64, (2, 3), "pads=[0,2,1,5], dilations=[1,3]", ((9, (70, 60)),)),
    "narrow_long": (convolution, 32, 3, (2, 9), "pads=[0,0,0,0]", ((1, (2, 9)), (2, (200, 131)))),
    "narrow_far": (
        convolution,
        40,
        72,
        (1, 11),
        "pads=[0,25,0,25], dilations=[1,5]",
        ((1, (1, 3)), (3, (1, 20001))),
    ),
    "grouped_pixels": (convolution, 384, 384, (1, 1), "group=24", ((3, (14, 15)),)),
    "narrow_volume": (convolution, 32, 24, (3, 3, 5), "pads=[1,1,2,1,1,2]", ((2, (20, 30, 41)),)),
    "grouped": (convolution, 72, 168, (3, 3), "group=3, pads=[1,1,1,1], strides=[2,1]", ((5, (57, 30)),)),
    "wide_groups": (convolution, 256, 384, (3, 3), "group=2, pads=[1,1,1,1]", ((1, (7, 5)), (9, (28, 27)))),
    "wide_groups_strided": (
        convolution,
        192,
        96,
        (3, 2),
        "group=3, strides=[2,2]",
        ((1, (3, 2)), (20, (57, 56))),
    ),
    "wide_groups_of_pixels": (
        convolution,
        768,
        768,
        (1, 1),
        "group=4",
        ((1, (1, 5)), (16, (1, 130)), (40, (9, 99))),
    ),
    "groups_of_32": (convolution, 64, 64, (3, 3), "group=2, pads=[1,1,1,1]", ((1, (2, 3)), (16, (56, 55)))),
    "groups_of_32_strided": (
        convolution,
        256,
        256,
        (3, 3),
        "group=8, strides=[2,2]",
        ((1, (3, 3)), (16, (29, 28))),
    ),
    "grouped_volume": (convolution, 48, 20, (3, 2, 3), "group=4, pads=[1,0,1,1,1,0]", ((2, (9, 10, 31)),)),
    "volume": (convolution, 72, 96, (3, 3, 3), "pads=[1,1,1,1,1,1]", ((1, (3, 7, 7)), (3, (17, 20, 19)))),
    "volume_beyond_tma": (convolution, 64, 8, (3, 1, 3), "dilations=[17,1,1]", ((2, (40, 5, 9)),)),
    "attention_stored_bias": (attention_with_a_stored_bias, 128, (0, 1, 2, 3), ((3, 520, 512), (1, 2, 1101))),
    "attention_unmasked": (attention, 64, "unmasked", -np.inf, LONG),
    "attention_padded": (attention, 32, "padded", -np.inf, LONG),
    "attention_causal": (attention, 128, "causal", -np.inf, LONG),
    "attention_spread_evenly": (attention, 80, "causal", LOWEST, LONG),
    "attention_full": (attention, 40, "full", -np.inf, LONG[:3]),
    "attention_unaligned": (attention, 30, "padded", -np.inf, LONG[:3]),
    "attention_widest": (attention, 256, "causal", -np.inf, LONG[:3]),
    "attention_in_halves": (attention, 512, "padded", -np.inf, LONG[:3]),
    "attention_grouped": (attention_with_grouped_heads, 2, 128, "K", GROUPED),
    "attention_fixed_keys": (attention_with_grouped_heads, 3, 96, 197, GROUPED),
}

# The precision, the limit of the error, and whether to tune.
MODES = {
    "exact": ("exact", 1e-5, False),
    "tf32": ("tf32", 2e-3, False),
    "tuned_tf32": ("tf32", 2e-3, True),
    "fp16": ("fp16", 4e-3, False),
    "tuned": ("fp16", 4e-3, True),
    "bf16": ("bf16", 3e-2, False),
}


@functools.lru_cache(1)
def answered(name):
    build, *arguments = LARGE[name]
    graph, feeds = build(*arguments)
    return graph, feeds, list(map(oracle(graph), feeds))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LARGE)
def test_large_kernel_is_close_to_float32(name, mode):
    precision, limit, tune = MODES[mode]
    graph, feeds, answers = answered(name)
    engine = castiron.compile(graph, device="cuda", precision=precision, tune=tune)
    for feed, expected in zip(feeds, answers, strict=True):
        assert relative_error(engine.run(feed)["y"], expected["y"]) <= limit


@pytest.mark.parametrize("rows", [3, 300])
def test_tf32_rounds_both_operands_to_nearest_and_keeps_what_is_not_finite(rows):
    """Cutting the low bits off would shrink every result, layer after layer."""
    nearly = np.float32(1 + 0.9 * 2**-10)
    text = "g (float[N,64] x) => (float[N,64] y) { product = MatMul(x, w)  y = Neg(product) }"
    engine = castiron.compile(model(text, w=np.full((64, 64), nearly)), device="cuda", precision="tf32")
    x = np.full((rows, 64), nearly)
    x[0, 5], x[1, 9] = np.uint32(0x7FFFFFFF).view(np.float32), np.inf
    y = engine(x)
    assert np.isnan(y[0]).all() and np.isneginf(y[1]).all()
    np.testing.assert_allclose(y[2:], -64 * nearly**2, 3e-4)


def test_a_float64_matmul_is_a_kernel_and_keeps_its_digits():
    w, bias = normal(1)(301, 70).astype(np.float64) / 3, normal(2)(70).astype(np.float64) / 3
    text = "g (double[N,301] x) => (double[N,70] y) { product = MatMul(x, w)  y = Add(product, bias) }"
    engine = castiron.compile(model(text, w=w, bias=bias), device="cuda")
    for rows in (1, 333):
        x = normal(3)(rows, 301).astype(np.float64) / 3
        assert relative_error(engine(x), x @ w + bias) < 1e-14
    assert "matmul" in engine.report.kernel_kinds


@pytest.mark.parametrize(
    ("reduction", "combine"), [("add", np.add), ("min", np.minimum), ("max", np.maximum)]
)
def test_many_integers_meet_in_few_bins(reduction, combine):
    text = f"""g (int64[B] x, int64[N] bins, int64[N] terms) => (int64[B] y) {{
        start = Neg(x)  y = ScatterElements<reduction="{reduction}">(start, bins, terms) }}"""
    engine, random = castiron.compile(model(text), device="cuda"), np.random.default_rng(0)
    for size, count in ((7, 5), (7, 100003), (1000, 700001), (5000, 100003)):
        x, terms = random.integers(-9, 9, size), random.integers(-(2**40), 2**40, count)
        bins, expected = random.integers(0, size - 1, count), -x
        combine.at(expected, bins, terms)
        np.testing.assert_array_equal(engine(x, bins, terms), expected)
    assert "segment_reduce" in engine.report.kernel_kinds


def test_a_nan_stays_in_its_own_group():
    graph, [feed] = convolution(96, 96, (3, 3), "group=3, pads=[1,1,1,1]", ((4, (30, 30)),))
    feed["x"][:, 32:64] = np.nan
    y = castiron.compile(graph, device="cuda", precision="fp16").run(feed)["y"]
    assert (
        np.isnan(y).all((0, 2, 3)).tolist()
        == np.isnan(y).any((0, 2, 3)).tolist()
        == [False] * 32 + [True] * 32 + [False] * 32
    )
