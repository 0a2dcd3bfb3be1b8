"""NaN, infinities and huge numbers end up where the source puts them, whatever a pass has rewritten."""

import numpy as np
import pytest

import castiron
from tests.support.devices import DEVICES, TUNED_DEVICES, compile_without_gpu, needs_gpu
from tests.support.graphs.building import i64, model
from tests.support.graphs.special_values import PATTERNS, special_case

COUNTS = {"attention": 120, "convolution": 60}


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 2e-2)])
@pytest.mark.parametrize("group", range(3))
@pytest.mark.parametrize("pattern", PATTERNS)
def test_special_values_reach_what_they_should(pattern, group, dtype, tolerance, device):
    for seed in range(group, COUNTS.get(pattern, 12), 3):
        source, feed, expected = special_case(pattern, seed, dtype)
        engine = castiron.compile(source, device=device)
        assert pattern != "attention" or engine.report.kernel_kinds["attention"] == 1
        np.testing.assert_allclose(engine(**feed), expected, tolerance, tolerance, err_msg=f"seed {seed}")


@needs_gpu
@pytest.mark.parametrize("group", range(3))
@pytest.mark.parametrize("pattern", COUNTS)
def test_special_values_do_so_in_tf32_too(pattern, group):
    for seed in range(group, COUNTS[pattern], 3):
        source, feed, expected = special_case(pattern, seed, np.float32)
        engine = castiron.compile(source, device="cuda", precision="tf32")
        np.testing.assert_allclose(engine(**feed), expected, 2e-2, 2e-2, err_msg=f"seed {seed}")


@pytest.mark.parametrize(("dtype", "architecture"), [(np.float16, 90), (np.float16, 80), (np.float32, 80)])
def test_cuda_kernels_compile_for_each_kind_of_mask(dtype, architecture):
    for seed in range(8):
        source, *_ = special_case("attention", seed, dtype)
        assert compile_without_gpu(source, architecture=architecture).report.kernel_kinds["attention"] == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod=1>"])
@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
def test_integer_division_by_zero_raises(dtype, op, device):
    source = model(f"g ({dtype}[n] a, {dtype}[n] b) => ({dtype}[n] y) {{ y = {op}(a, b) }}")
    engine, a = castiron.compile(source, device=device), np.full(70, 7, dtype)
    with pytest.raises(castiron.InputError, match="divided by zero"):
        engine(a, np.arange(70, dtype=dtype)[::-1])
    assert engine(a, a // 2).tolist() == [2 if op == "Div" else 1] * 70


@pytest.mark.parametrize("device", DEVICES)
def test_padding_around_a_quotient_divides_nothing(device):
    source = model(
        "g (int64[n] a, int64[n] b) => (int64[?] y) { q = Div(a, b)  y = Pad(q, pads) }", pads=i64([2, 1])
    )
    assert castiron.compile(source, device=device)([8, 9], [2, 3]).tolist() == [0, 0, 4, 3, 0]


@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("axis", [0, 1])
def test_many_fused_reductions_fit_shared_memory(axis, architecture):
    source, _ = many_means(axis)
    assert compile_without_gpu(source, architecture=architecture).report.kernel_kinds == {"reduction": 1}


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("axis", [0, 1])
def test_many_fused_reductions_are_right(axis, device):
    source, count = many_means(axis)
    x = np.random.default_rng(0).random((30001, 64), np.float32)
    expected = sum(np.maximum(x, i / count).mean(axis, np.float64) for i in range(count))
    np.testing.assert_allclose(castiron.compile(source, device=device)(x), expected, 1e-4)


def many_means(axis, count=20):
    terms = " ".join(f"x{i} = Max(x, c{i})  m{i} = ReduceMean<keepdims=0>(x{i}, axes)" for i in range(count))
    total = ", ".join(f"m{i}" for i in range(count))
    floors = {f"c{i}": np.float32(i / count) for i in range(count)}
    return model(
        f"g (float[n,64] x) => (float[?] y) {{ {terms}  y = Sum({total}) }}", axes=i64([axis]), **floors
    ), count
