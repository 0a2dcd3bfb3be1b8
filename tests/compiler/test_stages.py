"""What users see of models that run in stages: sequences, optionals, errors, and how often they compile."""

import numpy as np
import pytest

import castiron
from tests.support.devices import DEVICES, needs_gpu
from tests.support.graphs import CASES
from tests.support.graphs.building import f32, i64, model, normal


@pytest.mark.parametrize("device", DEVICES)
def test_sequences_are_lists_and_an_empty_optional_is_none(device):
    text = """g (seq(float[?]) list, optional(float[?]) extra)
            => (seq(float[?]) longer, optional(float[?]) same) {
        has = OptionalHasElement(extra)
        longer = If (has) <
            then_branch = yes () => (seq(float[?]) more) {
                item = OptionalGetElement(extra)
                more = SequenceInsert(list, item)
            },
            else_branch = no () => (seq(float[?]) unchanged) { unchanged = Identity(list) }>
        same = Identity(extra)
    }"""
    engine = castiron.compile(model(text), device=device)
    assert [str(port) for port in engine.inputs] == [
        "'list': sequence of float32[list[0]]",
        "'extra': optional float32[extra[0]]",
    ]
    longer, same = engine([[1, 2], []], [3])
    assert ([item.tolist() for item in longer], same.tolist()) == ([[1, 2], [], [3]], [3])
    assert engine([], None) == engine([]) == ([], None)
    with pytest.raises(castiron.InputError, match="'list' must be a list of tensors"):
        engine(f32([1]))
    with pytest.raises(castiron.InputError, match="'longer' is a sequence"):
        engine.run({"list": []}, out={"longer": f32([])})


@pytest.mark.parametrize("name", ["mask_then_layer_keeps_its_weights", "branch_on_data_with_stages_inside"])
def test_new_data_and_sizes_compile_nothing(name):
    source, feeds = CASES[name]()
    engine = castiron.compile(source, device="cpu")
    for feed in feeds:
        engine.run(feed)
    before, r = engine.report.compilations, normal(1)
    for length in range(20, 60):
        engine(r(length, *feeds[0]["x"].shape[1:]))
    assert engine.report.compilations == before


def test_a_loop_whose_state_grows_compiles_nothing_for_more_iterations():
    source, feeds = CASES["nested_loops_with_a_condition_on_data"]()
    engine = castiron.compile(source, device="cpu")
    engine.run(feeds[0])
    before = engine.report.compilations
    assert engine(feeds[0]["x"], 100)[0].shape == (202, 4)
    assert engine.report.compilations == before


@pytest.mark.parametrize("device", DEVICES)
def test_a_loop_over_a_table_of_offsets_compiles_nothing_for_more_iterations(device):
    """As PyTorch exports an embedding bag."""
    offsets = np.arange(101) * 3
    text = """g (float[300,4] x, int64 bags) => (float[n,1,4] y) {
        y = Loop (bags, "") <body = bag (int64 i, bool go) => (bool on, float[1,4] total) {
            on = Identity(go)
            first = Reshape(i, one)  second = Add(first, one)  third = Add(second, one)
            start = Slice(offsets, first, second)  end = Slice(offsets, second, third)
            rows = Slice(x, start, end)
            total = ReduceSum(rows, zero)
        }>
    }"""
    engine = castiron.compile(model(text, offsets=offsets, zero=i64([0]), one=i64([1])), device=device)
    x = normal(0)(300, 4)
    engine(x, i64(3))
    before = engine.report.compilations
    np.testing.assert_allclose(engine(x, i64(100)), x.reshape(100, 1, 3, 4).sum(2), atol=1e-6)
    assert engine.report.compilations == before


def test_stages_that_need_no_data_are_compiled_ahead():
    source, feeds = CASES["mask_then_layer_keeps_its_weights"]()
    engine = castiron.compile(source, device="cpu")
    assert [(port.dtype, port.shape[1]) for port in engine.outputs] == [(np.float32, 4)] * 2
    engine.prepare({"x": (9, 8)})
    engine.run(feeds[0])
    assert engine.report.compilations == 1


COLLECTING = """g (float[N] x, int64 trips) => (float[?, ?] all) {
    all = Loop (trips, ) <body = step (int64 i, bool go) => (bool still, float[?] seen) {
        still = Identity(go)
        BODY
    }>
}"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_loop_that_never_runs_collects_nothing_of_the_right_shape(device):
    engine = castiron.compile(
        model(COLLECTING.replace("BODY", "seen = Concat <axis = 0> (x, x)")), device=device
    )
    assert [engine(f32([1, 2, 3]), trips).shape for trips in (0, 2, -1)] == [(0, 6), (2, 6), (0, 6)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("at = Unsqueeze(i, zero) seen = Gather(x, at)", "index 2 is out of range"),
        (
            "at = Unsqueeze(i, zero) seen = Slice(x, zero, at)",
            r"float32\[0\] in its first iteration and float32\[1\]",
        ),
    ],
)
def test_an_error_inside_a_loop_is_raised_by_that_call_alone(body, message, device):
    engine = castiron.compile(model(COLLECTING.replace("BODY", body), zero=i64([0])), device=device)
    with pytest.raises(castiron.InputError, match=message):
        engine(f32([1, 2]), 3)
    assert len(engine(f32([1, 2]), 1)) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_bad_positions_are_input_errors(device):
    engine = castiron.compile(CASES["scatter_with_repeated_indices"]()[0], device=device)
    with pytest.raises(castiron.InputError, match="index 2 is out of range for an axis of size 2"):
        engine(np.zeros((2, 3)), [[2]], np.ones((1, 3)))
    engine = castiron.compile(CASES["sequence_built_in_a_loop_and_joined"]()[0], device=device)
    with pytest.raises(castiron.InputError, match="position 5 is out of range for a sequence of 2"):
        engine(np.zeros((2, 3)), 5)
    engine = castiron.compile(CASES["top_k_of_long_rows_with_ties"]()[0], device=device)
    with pytest.raises(castiron.InputError, match="cannot take the first"):
        engine(np.zeros((2, 3)), [4])


@pytest.mark.parametrize("device", DEVICES)
def test_random_ops_draw_from_their_distributions(device):
    text = """g (float[N] x)
            => (float[?] flat, float[?] bell, float[?] seeded, float[?] coins, int32[1, ?] classes) {
        flat = RandomUniformLike <low = -1.0, high = 3.0> (x)
        bell = RandomNormalLike <mean = 2.0, scale = 0.5> (x)
        seeded = RandomUniformLike <seed = 7.0> (x)
        coins = Bernoulli(x)
        classes = Multinomial <sample_size = 100000> (logits)
    }"""
    engine = castiron.compile(model(text, logits=f32([[0, -np.inf, np.log(3)]])), device=device)
    first, second = (engine.run({"x": np.full(100_000, 0.25, np.float32)}) for _ in range(2))
    # The tolerance is over eight standard errors.
    seen = [
        first["flat"].mean(),
        first["flat"].std(),
        first["bell"].mean(),
        first["bell"].std(),
        first["coins"].mean(),
    ]
    np.testing.assert_allclose(seen, [1, 4 / 12**0.5, 2, 0.5, 0.25], atol=0.03)
    np.testing.assert_allclose(np.bincount(first["classes"][0]) / 100_000, [0.25, 0, 0.75], atol=0.02)
    assert abs(np.corrcoef(first["flat"], second["flat"])[0, 1]) < 0.03
    assert abs(np.corrcoef(first["seeded"], second["seeded"])[0, 1]) < 0.03


@pytest.mark.parametrize("device", DEVICES)
def test_a_seeded_op_draws_the_same_sequence_in_each_new_engine(device):
    def draws(seed):
        text = f"g (float[N] x) => (float[N] y) {{ y = RandomNormalLike <seed = {seed}> (x) }}"
        engine = castiron.compile(model(text), device=device)
        return np.concatenate([engine(np.zeros(size, np.float32)) for size in (9, 9, 0, 5)])

    np.testing.assert_array_equal(draws(3.0), draws(3.0))
    assert len({*draws(3.0), *draws(4.0)}) == 46


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [8, 6, 3])
def test_a_long_scan_is_right_at_each_repeated_call(width, device):
    """A GPU replays such calls from graphs, but for the steps whose slices are not aligned."""
    text = """g (float[N] first, float[T,N] x) => (float[N] last, float[T,N] y) {
        last, y = Scan (first, x) <num_scan_inputs = 1, body = step (float[N] sum, float[N] row)
                                                               => (float[N] next, float[N] seen) {
            next = Add(sum, row)
            seen = Neg(next)
        }>
    }"""
    engine, rng = castiron.compile(model(text), device=device), np.random.default_rng(0)
    for steps in (1300, 1300, 1300, 2, 1300, 513, 513, 513):
        x = f32(rng.integers(-9, 9, (steps, width)))
        last, y = engine(x[0], x)
        np.testing.assert_array_equal(-y, x[0] + x.cumsum(0))
        np.testing.assert_array_equal(last, -y[-1])


@needs_gpu
def test_the_report_names_what_ran_on_the_host():
    source, feeds = CASES["unique_rows_and_suppressed_boxes"]()
    engine = castiron.compile(source, device="cuda")
    engine.run(feeds[0])
    assert engine.report.host_ops == ["Unique"]
    assert "on the host:   Unique" in str(engine.report)
