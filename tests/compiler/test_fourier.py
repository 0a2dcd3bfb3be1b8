"""Fourier transforms against NumPy's, at lengths that take each radix, a chirp, and a split."""

import numpy as np
import pytest

import castiron
from tests.support.devices import DEVICES, TUNED_DEVICES, compile_without_gpu, needs_gpu, relative_error
from tests.support.graphs.building import i64, model, normal

LENGTHS = [1, 2, 3, 4, 8, 12, 35, 97, 101, 64, 400, 512, 1024, 1009, 2 * 3 * 127]


def transform(parts, attributes="", length="", elements="N"):
    text = f"""g (float[R,{elements},{parts}] x) => (float[R,?,2] y) {{
        y = DFT<axis = 1 {attributes}>(x {length}) }}"""
    return model(text, **({"length": i64(60)} if length else {}))


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]


def as_pairs(x):
    return np.stack([x.real, x.imag], -1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("parts", "attributes", "oracle"),
    [
        (2, "", np.fft.fft),
        (2, ", inverse = 1", np.fft.ifft),
        (1, "", np.fft.fft),
        (1, ", onesided = 1", np.fft.rfft),
    ],
)
def test_one_engine_transforms_every_length(parts, attributes, oracle, device):
    engine = castiron.compile(transform(parts, attributes), device=device)
    for length in LENGTHS[:9] if device == "reference" else LENGTHS:
        x = normal(length)(1 if device == "reference" else 37, length, parts)
        signal = x[..., 0].astype(np.float64) if parts == 1 else as_complex(x)
        assert relative_error(engine.run({"x": x})["y"], as_pairs(oracle(signal))) < 2e-6, length


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("length", [8192, 8191, 32768, 10007])
def test_long_signals(length, device):
    x = normal(0)(3, length, 2)
    found = castiron.compile(transform(2), device=device).run({"x": x})["y"]
    assert relative_error(found, as_pairs(np.fft.fft(as_complex(x)))) < 2e-6


@pytest.mark.parametrize("device", DEVICES)
def test_a_signal_is_padded_or_cut_to_the_length(device):
    engine = castiron.compile(transform(2, length=", length"), device=device)
    for given in (25, 90):
        x = normal(0)(19, given, 2)
        assert relative_error(engine.run({"x": x})["y"], as_pairs(np.fft.fft(as_complex(x), 60))) < 2e-6


FIXED_LENGTHS = [2, 13, 24, 400, 7 * 11 * 13, 2048, 3**7, 8190]


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("length", FIXED_LENGTHS)
def test_a_fixed_length_has_a_kernel(length, device):
    engine = castiron.compile(transform(2, ", inverse = 1", elements=length), device=device)
    for rows in (1, 2 * 1024 // length + 3):
        x = normal(0)(rows, length, 2)
        assert relative_error(engine.run({"x": x})["y"], as_pairs(np.fft.ifft(as_complex(x)))) < 2e-6
    assert engine.report.kernel_kinds["fourier"] == 1


@pytest.mark.parametrize("length", FIXED_LENGTHS)
def test_cuda_kernels_compile(length):
    source = transform(1, ", onesided = 1", elements=length)
    engine = compile_without_gpu(source, [{"x": normal(0)(3, length, 1)}])
    assert engine.report.kernel_kinds == {"fourier": 1}


@pytest.mark.parametrize(
    ("length", "device"),
    [(30, "cpu"), (202, "cpu"), (256, "cpu"), *(pytest.param(n, "cuda", marks=needs_gpu) for n in (30, 256))],
)
def test_a_row_keeps_its_nan_to_itself_and_real_bins_are_real(length, device):
    x = normal(0)(20, length, 1)
    x[3, 7] = np.nan
    engine = castiron.compile(transform(1, ", onesided = 1", elements=length), device=device)
    y = engine.run({"x": x})["y"]
    assert "fourier" in engine.report.kernel_kinds
    np.testing.assert_array_equal(
        np.isnan(y).any(-1), np.broadcast_to(np.arange(20)[:, None] == 3, y.shape[:2])
    )
    np.testing.assert_array_equal(y[:, [0, -1], 1], 0)
