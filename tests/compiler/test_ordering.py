"""Top-k, sorts, scans and segment reductions give NumPy's bits, on both sides of each kernel's limits."""

import numpy as np
import pytest

import castiron
from tests.support.devices import TUNED_DEVICES
from tests.support.graphs.building import i64, model
from tests.support.graphs.ordering import cumulative_sum, scatter_rows, top_k

pytestmark = pytest.mark.parametrize("device", TUNED_DEVICES)

ELEMENTS = {
    "float16": np.float16,
    "float": np.float32,
    "double": np.float64,
    "int8": np.int8,
    "int32": np.int32,
    "int64": np.int64,
}

# For each count, the rows and their lengths.
SELECTIONS = {
    1: ((3, 1), (70, 7), (2, 257), (1, 8193)),
    8: ((1, 8), (133, 9), (37, 64), (5, 256), (140, 1000), (2, 20011)),
    33: ((3, 33), (2, 66), (3, 8192), (1, 70001)),
    100: ((2, 199), (2, 3300), (2, 16385)),
    1024: ((1, 1024), (2, 1025), (1, 2048), (1, 40000)),
    1025: ((3, 1025), (2, 4096), (1, 4097), (2, 13000)),
    4096: ((2, 8192), (1, 300001)),
    4097: ((2, 9000),),
}


def rows_of_every_kind(dtype, rows, length):
    """Spread over all bit patterns, with many ties, all equal, in order either way, and with extremes."""
    rng = np.random.default_rng(length)
    spread = rng.integers(0, 256, (rows, length * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    ties = rng.integers(-3, 4, (rows, length)).astype(dtype)
    if np.issubdtype(dtype, np.floating):
        extremes = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], dtype)
    else:
        extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    ordered = np.sort(spread)
    return (
        spread,
        ties,
        np.ones_like(ties),
        ordered,
        ordered[:, ::-1].copy(),
        rng.choice(extremes, ties.shape),
    )


def stable_order(x, largest):
    """NaN is the largest, and equal elements keep their order in either direction."""
    if not largest:
        return np.argsort(x, kind="stable")
    return x.shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]


def check_selection(engine, x, count, largest):
    results = engine.run({"x": x, "k": i64([count])})
    positions = stable_order(x, largest)[:, :count]
    np.testing.assert_array_equal(results["positions"], positions, strict=True)
    np.testing.assert_array_equal(results["y"], np.take_along_axis(x, positions, 1), strict=True)


@pytest.mark.parametrize(("element", "largest"), [("float16", 1), ("float", 1), ("int32", 0), ("int64", 1)])
def test_top_k_is_stable_and_takes_nan_for_the_largest(element, largest, device):
    engine = castiron.compile(top_k(element, "L", None, largest), device=device)
    for count, shapes in SELECTIONS.items():
        for shape in shapes:
            for x in rows_of_every_kind(ELEMENTS[element], *shape):
                check_selection(engine, x, count, largest)


@pytest.mark.parametrize("element", ["float16", "float", "double"])
def test_whole_rows_are_sorted_whatever_their_ranges(element, device):
    m = model(f"""
    g ({element}[R,L] x) => ({element}[R,L] y, int64[R,L] positions) {{
        length = Shape<start=1>(x)
        y, positions = TopK<largest=0>(x, length)
    }}""")
    engine = castiron.compile(m, device=device)
    # A GPU's blocks take several tiles each only in the last two.
    for rows, length in ((1, 65), (1, 8193), *(((200, 4200), (1, 600011)) if device == "cuda" else ())):
        x = np.concatenate(rows_of_every_kind(ELEMENTS[element], rows, length))
        np.testing.assert_array_equal(engine.run({"x": x})["positions"], stable_order(x, 0))


@pytest.mark.parametrize("element", ["float", "double", "int32", "int64"])
def test_cumulative_sums_cross_tiles_and_runs(element, device):
    engine, rng = castiron.compile(cumulative_sum(element), device=device), np.random.default_rng(0)
    lines = (
        (300, 32, 1),
        (5, 33, 1),
        (3, 257, 1),
        (2, 2049, 1),
        (2, 6145, 1),
        (300, 7000, 1),
        (1, 700001, 1),
    )
    for shape in (*lines, (2, 9000, 3), (2, 41, 170), (1, 1, 5)):
        x = rng.integers(-9, 10, shape).astype(ELEMENTS[element])
        np.testing.assert_array_equal(engine.run({"x": x})["y"], x.cumsum(1, x.dtype), strict=True)


def test_cumulative_sums_keep_negative_zero_and_spread_nan_only_forwards(device):
    x = np.full((1, 9000, 1), -0.0, np.float32)
    x[0, 5000] = np.nan
    y = castiron.compile(cumulative_sum("float"), device=device).run({"x": x})["y"].ravel()
    assert y[:5000].tobytes() == x[0, :5000].tobytes()
    assert np.isnan(y[5000:]).all()


# Segments, terms and width. A third of the terms go to one segment.
SEGMENTS = (
    (1, 1, 1),
    (300, 5000, 1),
    (257, 1500, 64),
    (70000, 9000, 3),
    (4, 3000, 20),
    (9, 40, 300),
    (1, 600, 8),
)


@pytest.mark.parametrize(
    ("element", "reduction", "start"),
    [
        *((element, "add", "Abs") for element in ELEMENTS),
        ("float", "add", "Identity"),
        ("float", "max", "Abs"),
        ("float16", "min", "Abs"),
        ("double", "mul", "Abs"),
        ("int64", "min", "Abs"),
        ("int32", "max", "Abs"),
    ],
)
def test_segments_take_in_their_terms_in_order(element, reduction, start, device):
    engine = castiron.compile(scatter_rows(element, reduction, start), device=device)
    rng = np.random.default_rng(1)
    dtype = ELEMENTS[element]
    function = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}[reduction]
    for segments, count, width in SEGMENTS:
        x, terms = (rng.standard_normal((rows, width)) for rows in (segments, count))
        x, terms = ((1 + a / 100 if reduction == "mul" else a * 20).astype(dtype) for a in (x, terms))
        rows = np.where(rng.random(count) < 1 / 3, segments // 2, rng.integers(0, segments, count))
        expected = (np.abs(x) if start == "Abs" else x).astype(np.float32 if dtype == np.float16 else dtype)
        function.at(expected, rows, terms.astype(expected.dtype))
        # Later calls replay a graph.
        for _ in range(3):
            y = engine.run({"x": x, "rows": rows[:, None], "terms": terms})["y"]
            np.testing.assert_array_equal(y, expected.astype(dtype), strict=True)


# Rows, updates and the width: on both sides of the limits of a GPU's three kernels, in each size of word.
REPLACEMENTS = (
    (50, 4096, 3),
    (50, 4097, 3),
    (1, 70001, 1),
    (9001, 20000, 16),
    (3001, 5000, 34),
    (400000, 5000, 4),
)


@pytest.mark.parametrize("element", ["int8", "float16", "double"])
@pytest.mark.parametrize("start", ["Abs", "Identity"])
def test_the_last_update_of_a_row_stays(element, start, device):
    engine = castiron.compile(scatter_rows(element, "none", start), device=device)
    rng = np.random.default_rng(2)
    for size, count, width in REPLACEMENTS:
        x, terms = (rng.integers(0, 100, (rows, width)).astype(ELEMENTS[element]) for rows in (size, count))
        rows, expected = rng.integers(0, size, count), x.copy()
        for row, term in zip(rows, terms, strict=True):
            expected[row] = term
        for _ in range(3):
            y = engine.run({"x": x, "rows": rows[:, None], "terms": terms})["y"]
            np.testing.assert_array_equal(y, expected, strict=True)


def test_layers_with_the_same_segments_take_in_their_terms_in_order(device):
    text = """g (float[S,W] x, int64[N,1] rows, int64[N] picks, float[N,1] weights, float[N,W] terms)
    => (float[S,W] y) {
        start = Abs(x)
        first = ScatterND<reduction="add">(start, rows, terms)
        picked = Gather(first, picks)
        weighted = Mul(picked, weights)
        second = ScatterND<reduction="add">(start, rows, weighted)
        again = Gather(second, picks)
        y = ScatterND<reduction="max">(start, rows, again) }"""
    engine, rng = castiron.compile(model(text), device=device), np.random.default_rng(3)
    for size, count, width in (*SEGMENTS, (5, 0, 2), (5, 1, 2)):
        x, terms = (rng.standard_normal((rows, width), np.float32) for rows in (size, count))
        rows, picks = rng.integers(0, size, (2, count))
        weights = rng.standard_normal((count, 1), np.float32)
        first, second, expected = np.abs(x), np.abs(x), np.abs(x)
        np.add.at(first, rows, terms)
        np.add.at(second, rows, first[picks] * weights)
        np.maximum.at(expected, rows, second[picks])
        np.testing.assert_array_equal(engine(x, rows[:, None], picks, weights, terms), expected, strict=True)
