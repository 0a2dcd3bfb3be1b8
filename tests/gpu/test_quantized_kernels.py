"""The CUDA kernels of packed weights, integers and scaled codes, at sizes that reach their tails."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo, float8_e4m3fn

import castiron
from tests.support.devices import needs_gpu, needs_wgmma, oracle, relative_error
from tests.support.graphs.building import model, normal
from tests.support.graphs.kernels import residual_mlp, residual_mlp_weights

pytestmark = needs_gpu

FEW_ROWS = (1, 2, 5, 8, 9, 16, 17)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", bfloat16)])
@pytest.mark.parametrize(("depth", "width"), [(4096, 700), (896, 9001)])
@pytest.mark.parametrize("mode", ["int8_weights", "fp8_weights", "int4_weights"])
def test_packed_weights_are_multiplied_exactly(mode, depth, width, precision, dtype):
    """So the result is the reference's for the same halves, but for one rounding."""
    w = normal(1)(depth, width)
    if mode == "int4_weights":  # on their grid, since the two devices may break a tie differently
        levels = np.random.default_rng(1).permuted(
            np.tile(np.arange(32) % 16, (depth // 32, width, 1)), axis=2
        )
        w = ((levels - np.round(5 * w[::32, :, None]) % 16) / 2 ** (1 + levels[..., :1] % 3)).transpose(
            0, 2, 1
        )
    text = f"g (float[M,{depth}] x) => (float[M,{width}] y) {{ y = MatMul(x, w) }}"
    source = model(text, w=w.reshape(depth, width).astype(np.float32))
    engine = castiron.compile(source, device="cuda", precision=precision, quantize=mode)
    x = normal(2)(16, depth).astype(dtype).astype(np.float32)
    expected = castiron.compile(source, device="reference", quantize=mode)(x)
    for rows in FEW_ROWS[:-1]:
        np.testing.assert_allclose(engine(x[:rows]), expected[:rows], float(finfo(dtype).eps), 1e-2)


@pytest.mark.parametrize("precision", ["exact", "fp16", "bf16"])
@pytest.mark.parametrize("mode", ["int8_weights", "fp8_weights", "int4_weights"])
def test_packed_weights_keep_infinities(mode, precision):
    source = model(
        "g (float[M,2048] x) => (float[M,600] y) { y = MatMul(x, w) }", w=normal(1)(2048, 600) / 64
    )
    engine = castiron.compile(source, device="cuda", precision=precision, quantize=mode)
    assert engine.report.kernel_kinds["quantized_matmul"] == 1
    x = normal(2)(17, 2048)
    x[0, 77], x[1, 2047], x[2, 5] = np.inf, -np.inf, np.nan
    x[3, 900] = 6e4 if precision == "fp16" else 1e38
    expected = castiron.compile(source, device="reference", quantize=mode)(x)
    assert np.isinf(expected[:2]).mean() > 0.9
    for rows in FEW_ROWS:
        y = engine(x[:rows])
        np.testing.assert_array_equal(y[:3], expected[:rows][:3])
        for row in range(3, rows):
            assert relative_error(y[row], expected[row]) < 1e-2


@needs_wgmma
@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize(("mode", "codes", "largest"), [("int8", np.int8, 127), ("fp8", float8_e4m3fn, 448)])
def test_large_layers_round_their_rows_to_8_bits(mode, codes, largest, tune):
    """Rows that lie on their own grid lose nothing by it."""
    source = model(
        "g (float[M,2064] x) => (float[M,1120] y) { y = Gemm(x, w, b) }",
        w=normal(1)(2064, 1120),
        b=normal(3)(1120),
    )
    engine = castiron.compile(source, device="cuda", precision="bf16", quantize=mode, tune=tune)
    assert engine.report.kernel_kinds["quantized_matmul"] == 1
    x = (normal(2)(3000, 2064) * 30).clip(-127, 127).astype(codes).astype(np.float32)
    x[:, 5] = largest
    x *= 2.0 ** -(np.arange(3000)[:, None] % 5)
    expected = castiron.compile(source, device="cpu", quantize=f"{mode}_weights")(x)
    for rows in (3, 17, 200, 3000):
        assert relative_error(engine(x[:rows]), expected[:rows]) < 3e-3
    x[1, 9] = np.inf
    assert np.isfinite(engine(x[:40])).any(axis=1).tolist() == [True, False] + [True] * 38


def integers(seed, dtype, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


@needs_wgmma
@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize(
    ("dtype", "zero", "weights_zero"), [("uint8", 0, 128), ("uint8", 77, 3), ("int8", -9, 0)]
)
def test_integer_matmuls_are_exact_on_tensor_cores(dtype, zero, weights_zero, tune):
    w = integers(1, dtype, 1040, 416)
    text = f"g ({dtype}[M,1040] x) => (int32[M,416] y) {{ y = MatMulInteger(x, w, zero, weights_zero) }}"
    source = model(text, w=w, zero=np.array(zero, dtype), weights_zero=np.array(weights_zero, dtype))
    engine = castiron.compile(source, device="cuda", tune=tune)
    assert engine.report.kernel_kinds["integer_matmul"] == 1
    for rows in (1, 70, 9000):
        x = integers(rows, dtype, rows, 1040)
        assert np.array_equal(engine(x), (x - np.float64(zero)) @ (w - np.float64(weights_zero)))


@needs_wgmma
@pytest.mark.parametrize("zero", [0, 131])
@pytest.mark.parametrize(("channels", "size", "stride"), [(64, 3, 1), (144, 3, 2), (256, 1, 1), (48, 1, 2)])
def test_integer_convolutions_are_exact_on_tensor_cores(channels, size, stride, zero):
    attributes = f"pads={[size // 2] * 4}, strides={[stride] * 2}"
    body = f"y = ConvInteger<{attributes}>(x, w, zero)"
    text = f"g (uint8[N,{channels},H,W] x) => (int32[N,96,?,?] y) {{ {body} }}"
    source = model(text, w=integers(1, "int8", 96, channels, size, size), zero=np.uint8(zero))
    engine, expected = (castiron.compile(source, device=device) for device in ("cuda", "cpu"))
    assert engine.report.kernel_kinds["integer_conv"] == 1
    for shape in ((1, channels, 5, 4), (9, channels, 57, 60)):
        assert np.array_equal(engine(x := integers(2, "uint8", *shape)), expected(x))


# For each kind of codes: the mode, their type, and a range that calibration turns into steps of 1.
GRIDS = {
    "uint8": ("int8", np.int16, 0, 255),
    "uint8_with_a_zero_point": ("int8", np.int16, -55, 200),
    "int8": ("int8", np.int16, -127, 127),
    "fp8": ("fp8", float8_e4m3fn, -224, 224),
}


def on_grid(grid, *shape):
    """Values that rounding keeps. A model adds 1 to them, so that some kernel comes before their layer."""
    _, codes, low, high = GRIDS[grid]
    x = (normal(2)(*shape) * 40).clip(low, high).astype(codes).astype(np.float32)
    x.flat[:2] = low, high
    return x - 1


def calibrated(source, grid, example, **options):
    """On the GPU, and then with only the weights rounded."""
    mode = GRIDS[grid][0]
    exactly = castiron.Quantization(mode, percentile=100, smoothing=False)
    engine = castiron.compile(source, device="cuda", quantize=exactly, calibration=[example], **options)
    return engine, castiron.compile(source, device="cpu", quantize=f"{mode}_weights")


@needs_wgmma
@pytest.mark.parametrize(("precision", "tune"), [("exact", False), ("fp16", False), ("exact", True)])
@pytest.mark.parametrize(("depth", "width"), [(272, 384), (1040, 1001), (4112, 100)])
@pytest.mark.parametrize("grid", ["uint8_with_a_zero_point", "fp8"])
def test_calibrated_matmuls_multiply_their_codes(grid, depth, width, precision, tune):
    body = "shifted = Add(x, one) h = Gemm(shifted, w, b) y = Mul(h, gains)"
    weights = {"w": normal(1)(depth, width) / 40, "b": normal(3)(width), "gains": normal(4)(width)}
    source = model(
        f"g (float[M,{depth}] x) => (float[M,{width}] y) {{ {body} }}", one=np.float32(1), **weights
    )
    x = on_grid(grid, 5000, depth)
    engine, expected = calibrated(source, grid, x, precision=precision, tune=tune)
    assert engine.report.kernel_kinds == {"map": 1, "scaled_matmul": 1}
    # Tensor cores keep about 14 bits of a sum of float8.
    limit = 6e-3 if grid == "fp8" else 1e-5 if precision == "exact" else 1e-3
    for rows in (1, 70, 5000):
        assert relative_error(engine(x[:rows]), expected(x[:rows])) < limit


@needs_wgmma
@pytest.mark.parametrize(
    ("channels", "size", "stride"),
    [(32, 3, 1), (64, 3, 1), (144, 3, 2), (256, 3, 1), (256, 1, 1), (272, 1, 2)],
)
@pytest.mark.parametrize("grid", ["uint8", "int8", "fp8"])
def test_calibrated_convolutions_multiply_their_codes(grid, channels, size, stride):
    attributes = f"pads={[size // 2] * 4}, strides={[stride] * 2}"
    body = f"shifted = Add(x, one) h = Conv<{attributes}>(shifted, w, b) y = Relu(h)"
    weights = {"w": normal(1)(104, channels, size, size) / 40, "b": normal(3)(104), "one": np.float32(1)}
    source = model(f"g (float[N,{channels},H,W] x) => (float[N,104,?,?] y) {{ {body} }}", **weights)
    engine, expected = calibrated(source, grid, on_grid(grid, 1, channels, 9, 9))
    assert engine.report.kernel_kinds["scaled_matmul" if size == stride == 1 else "scaled_conv"] == 1
    for shape in ((1, channels, 5, 4), (9, channels, 57, 60)):
        x = on_grid(grid, *shape)
        assert relative_error(engine(x), expected(x)) < (6e-3 if grid == "fp8" else 1e-5)


@needs_wgmma
@pytest.mark.parametrize(("mode", "limit"), [("int8", 0.03), ("fp8", 0.08)])
def test_codes_pass_from_layer_to_layer(mode, limit):
    source, x = residual_mlp(), normal(0)(300, 256)
    engine = castiron.compile(source, device="cuda", precision="fp16", quantize=mode, calibration=[x])
    assert 1e-3 < relative_error(engine(x), oracle(source)({"x": x})["y"]) < limit
    np.testing.assert_array_equal(castiron.load(engine.to_bytes(), device="cuda")(x), engine(x))
    new = residual_mlp_weights(7)
    engine.refit(new)
    assert relative_error(engine(x), oracle(residual_mlp(**new))({"x": x})["y"]) < 2 * limit


@pytest.mark.parametrize("group", [32, 64, 256, 1024])
def test_one_row_by_nibbles_equals_that_row_among_others(group):
    source = model("g (float[M,3072] x) => (float[M,1001] y) { y = MatMul(x, w) }", w=normal(1)(3072, 1001))
    nibbles = castiron.Quantization("int4_weights", group_size=group)
    engine, x = (
        castiron.compile(source, device="cuda", precision="fp16", quantize=nibbles),
        normal(2)(2, 3072),
    )
    assert relative_error(engine(x[:1]), engine(x)[:1]) < 3e-4
