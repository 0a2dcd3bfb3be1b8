"""Models that come quantized, against integer arithmetic in NumPy and against ONNX's reference."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import castiron
from castiron._tools.cli import main
from tests.support.devices import DEVICES, TUNED_DEVICES, compile_without_gpu, relative_error
from tests.support.graphs.building import model

RANDOM = np.random.default_rng(0)
BYTES = [np.uint8, np.int8]


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(RANDOM.integers(limits.min, limits.max + 1, shape), dtype)


def scales(*shape):
    return np.asarray(RANDOM.uniform(0.01, 0.02, shape), np.float32)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def kinds(engine):
    return {kind: count for kind, count in engine.report.kernel_kinds.items() if kind != "map"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("right", BYTES)
@pytest.mark.parametrize("left", BYTES)
def test_an_integer_matmul_is_exact_at_full_range(left, right, device):
    b, a_zero, b_zero = codes(right, 301, 70), codes(left), codes(right, 70)
    b[:, 0], b[:, 1] = np.iinfo(right).min, np.iinfo(right).max
    text = f"g ({left.__name__}[N,M,301] a) => (int32[N,M,70] y) {{ y = MatMulInteger(a, b, za, zb) }}"
    engine = castiron.compile(model(text, b=b, za=a_zero, zb=b_zero), device=device)
    for shape in ((1, 1), (3, 9)):
        a = codes(left, *shape, 301)
        a[0, 0] = np.iinfo(left).max
        expected = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
        np.testing.assert_array_equal(engine(a), expected, strict=True)
    assert device != "cpu" or kinds(engine) == {"integer_matmul": 1}


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize(
    ("window", "attributes"),
    [
        ((3, 3), "pads=[1,2,0,1]"),
        ((1, 1), "strides=[2,2]"),
        ((2, 3), "dilations=[2,2], pads=[2,2,2,2], strides=[1,2]"),
        ((5,), "pads=[2,1]"),
    ],
)
def test_an_integer_convolution_is_exact_at_full_range(window, attributes, device):
    space = ",".join("HW"[: len(window)])
    unknown = ",".join("?" * len(window))
    text = f"""g (uint8[N,5,{space}] x) => (int32[N,19,{unknown}] y) {{
        y = ConvInteger<{attributes}>(x, w, zx, zw) }}"""
    source = model(text, w=codes(np.int8, 19, 5, *window), zx=codes(np.uint8), zw=codes(np.int8))
    engine, reference = castiron.compile(source, device=device), ReferenceEvaluator(source)
    for batch, size in ((1, 5), (3, 12)):
        x = codes(np.uint8, batch, 5, *[size] * len(window))
        np.testing.assert_array_equal(engine(x), reference.run(None, {"x": x})[0], strict=True)
    assert device != "cpu" or kinds(engine) == {"integer_conv": 1}


def pair(name):
    return f"{name}_q = QuantizeLinear({name}, s, z)\n{name}_dq = DequantizeLinear({name}_q, s, z)"


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("dtype", BYTES)
def test_pairs_around_layers_become_integer_products(dtype, device):
    """The scales are powers of two, so float sums are exact too, and every tie rounds the same way."""
    source = model(
        f"""g (float[N,4,6,6] x) => (float[N,10] y) {{
            {pair("x")}
            filters = DequantizeLinear<axis=0>(w, ws, wz)
            image = Conv<pads=[1,1,1,1]>(x_dq, filters, bias)
            {pair("image")}
            sum = Add(image_dq, x_dq)
            active = Relu(sum)
            {pair("active")}
            flat = Flatten(active_dq)
            matrix = DequantizeLinear(v, vs)
            y = Gemm<transB=1>(flat, matrix)
        }}""",
        opset=21,
        s=np.float32(2**-4),
        z=np.array(100 if dtype == np.uint8 else -20, dtype),
        w=codes(np.int8, 4, 4, 3, 3),
        ws=np.float32([2**-8, 2**-9, 2**-7, 2**-8]),
        wz=np.int8([0, 3, -5, 0]),
        bias=np.float32([0.5, -1, 0, 0.25]),
        v=codes(np.int8, 10, 144),
        vs=np.float32(2**-6),
    )
    engine, x = castiron.compile(source, device=device), floats(3, 4, 6, 6)
    np.testing.assert_array_equal(engine(x), ReferenceEvaluator(source).run(None, {"x": x})[0])
    assert device != "cpu" or kinds(engine) == {"integer_conv": 1, "integer_matmul": 1}
    assert len(engine.report.quantized) == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("scale", [0.02, -0.02])
def test_a_max_pool_reads_codes_if_their_scale_is_positive(scale, dtype, device, tmp_path, capsys):
    text = f"""g ({dtype.__name__}[N,20,9,8] x) => (float[N,20,5,4] y) {{
        real = DequantizeLinear(x, s, z)
        y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(real) }}"""
    source, x = model(text, opset=21, s=np.float32(scale), z=np.array(9, dtype)), codes(dtype, 2, 20, 9, 8)
    engine = castiron.compile(source, device=device)
    np.testing.assert_array_equal(engine(x), ReferenceEvaluator(source).run(None, {"x": x})[0], strict=True)
    if device == "cpu":
        onnx.save(source, tmp_path / "pool.onnx")
        main(["inspect", str(tmp_path / "pool.onnx"), "--device=cpu", "--stage=kernels"])
        (pool,) = (line for line in capsys.readouterr().out.splitlines() if ": pool ->" in line)
        assert (dtype.__name__ in pool) == (scale > 0)


def test_a_refit_replaces_the_weights_whose_pairs_would_saturate():
    small, large = codes(np.int8, 300, 40) // 4, codes(np.int8, 300, 40)
    text = "g (uint8[N,300] a) => (int32[N,40] y) { y = MatMulInteger(a, b) }"
    engine, a = castiron.compile(model(text, b=small), device="cpu"), codes(np.uint8, 9, 300)
    for b in (small, large, small):
        engine.refit({"b": b})
        np.testing.assert_array_equal(engine(a), a.astype(np.int32) @ b.astype(np.int32), strict=True)


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize(
    ("element", "low", "high", "block", "is_packed"),
    [
        (TensorProto.INT8, -128, 128, 0, True),
        (TensorProto.UINT8, 0, 256, 16, True),
        (TensorProto.INT4, -8, 8, 32, True),
        (TensorProto.UINT4, 0, 16, 16, True),
        (TensorProto.INT8, -128, 128, 5, False),
    ],
)
def test_dequantized_weights_stay_packed(element, low, high, block, is_packed, device):
    depth, columns = 75, 21
    shape = (-(-depth // block), columns) if block else (columns,)
    b, zero, scale = (
        RANDOM.integers(low, high, (depth, columns)),
        RANDOM.integers(low, high, shape),
        scales(*shape),
    )
    grain = f"axis=0, block_size={block}" if block else "axis=1"
    source = model(
        f"""g (float[N,{depth}] x) => (float[N,{columns}] y) {{
            w = DequantizeLinear<{grain}>(b, s, z) y = MatMul(x, w) }}""",
        opset=21,
        ir=10,
        s=scale,
    )
    for name, array in (("b", b), ("z", zero)):
        source.graph.initializer.append(
            helper.make_tensor(name, element, array.shape, array.ravel().tolist())
        )
    zero, scale = (np.repeat(x, block, 0)[:depth] if block else x for x in (zero, scale))
    engine = castiron.compile(source, device=device)
    for rows in (1, 7, 30):
        x = floats(rows, depth)
        assert relative_error(engine(x), x @ ((b - zero) * scale)) < 1e-6
    assert device != "cpu" or kinds(engine) == {"quantized_matmul" if is_packed else "matmul": 1}


def test_a_scale_that_varies_along_the_depth_is_not_taken_out_of_the_sum():
    b, scale = codes(np.int8, 16, 16), scales(16)
    text = f"""g (float[N,16] x) => (float[N,16] y) {{
        {pair("x")} w = DequantizeLinear<axis=0>(b, ws) y = MatMul(x_dq, w) }}"""
    source, x = model(text, 21, b=b, ws=scale, s=np.float32(0.03), z=np.uint8(128)), floats(3, 16)
    expected = ReferenceEvaluator(source).run(None, {"x": x})[0]
    assert relative_error(castiron.compile(source, device="cpu")(x), expected) < 1e-6


def nbits(depth, columns, bits, block, dtype, has_zero_points=True, level=0):
    """The model, with a bias and a ReLU, and its weights as floats."""
    blocks = -(-depth // block)
    levels = RANDOM.integers(0, 2**bits, (columns, blocks, block), np.uint8)
    scale = (scales(columns, blocks, 1) * 2 ** (4 - bits)).astype(dtype)
    zero = RANDOM.integers(0, 2**bits, scale.shape).astype(dtype) if has_zero_points else 2.0 ** (bits - 1)
    arrays = {
        "b": levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4,
        "s": scale.ravel(),
        "bias": np.full(columns, 0.25, dtype),
    } | ({"z": zero.ravel()} if has_zero_points else {})
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    inputs = ["x", "b", "s", "z" if has_zero_points else "", "", "bias"]
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [
            helper.make_node("MatMulNBits", inputs, ["h"], domain="com.microsoft", **attributes),
            helper.make_node("Relu", ["h"], ["y"]),
        ],
        "g",
        [helper.make_tensor_value_info("x", element, ["N", depth])],
        [helper.make_tensor_value_info("y", element, ["N", columns])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    weights = ((levels.astype(np.float32) - zero) * scale).reshape(columns, -1)[:, :depth]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), weights.T


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize(
    ("depth", "columns", "bits", "block", "dtype", "has_zero_points", "level", "limit"),
    [
        (300, 70, 4, 32, np.float32, True, 0, 1e-6),
        (300, 70, 8, 16, np.float32, False, 4, 1e-6),
        (300, 70, 4, 128, np.float32, True, 4, 1e-2),
        (48, 5, 4, 16, np.float32, False, 4, 1e-2),
        # Large enough to stay packed on a GPU.
        (2304, 459, 4, 32, np.float16, True, 0, 1e-3),
        (4224, 250, 8, 128, np.float16, False, 0, 1e-3),
        (2112, 500, 8, 16, np.float16, True, 0, 1e-3),
        (2560, 2300, 4, 512, np.float16, False, 0, 1e-3),
    ],
)
def test_matmul_nbits(depth, columns, bits, block, dtype, has_zero_points, level, limit, device):
    source, weights = nbits(depth, columns, bits, block, dtype, has_zero_points, level)
    engine = castiron.compile(source, device=device)
    for rows in (1, 3, 7, 16, 40):
        x = floats(rows, depth).astype(dtype)
        assert relative_error(engine(x), np.maximum(x.astype(np.float32) @ weights + 0.25, 0)) < limit
    assert ("quantized_matmul" in kinds(engine)) == (device == "cpu" or dtype == np.float16)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_a_row_does_not_hide_what_is_not_finite(poison):
    x = floats(2, 64)
    x[0, 40] = poison
    source = nbits(64, 8, 4, 32, np.float32, level=4)[0]
    y = castiron.compile(source, device="cpu", outputs=["h"])(x)
    assert not np.isfinite(y[0]).any() and np.isfinite(y[1]).all()


def test_the_gpus_kernels_for_packed_weights_compile():
    engine = compile_without_gpu(nbits(2304, 459, 4, 32, np.float16)[0])
    assert engine.report.kernel_kinds == {"quantized_matmul": 1}


def test_a_gpu_expands_other_weights_once_and_says_so():
    report = compile_without_gpu(nbits(256, 64, 4, 32, np.float16)[0]).report
    assert report.kernel_kinds == {"matmul": 1}
    assert "does not speed up 1 layer" in report.notes[0]


def float8_layers(with_zero_points):
    """As NVIDIA's ModelOpt exports them, with pairs on the float weights too."""
    zero = ", z" if with_zero_points else ""

    def rounded(name, scale):
        return f"""{name}_q = QuantizeLinear<output_dtype=17>({name}, {scale}{zero})
            {name}_dq = DequantizeLinear({name}_q, {scale}{zero})"""

    source = model(
        f"""g (float[N,32,H,W] x) => (float[N,H,W,48] y) {{
            {rounded("x", "s")} {rounded("w", "ws")}
            image = Conv<pads=[1,1,1,1]>(x_dq, w_dq)
            active = Relu(x)
            {rounded("active", "s")} {rounded("v", "ws")}
            pixels = Transpose<perm=[0,2,3,1]>(active_dq)
            around = MatMul(pixels, v_dq)
            through = Transpose<perm=[0,2,3,1]>(image)
            y = Add(around, through)
        }}""",
        opset=21,
        ir=10,
        s=np.float32(2**-5),
        ws=np.float32(2**-10),
        w=floats(48, 32, 3, 3) / 17,
        v=floats(32, 48) / 7,
    )
    source.graph.initializer.append(helper.make_tensor("z", TensorProto.FLOAT8E4M3FN, [], [0]))
    return source


@pytest.mark.parametrize("with_zero_points", [False, True])
def test_float8_pairs_around_layers_become_scaled_products_on_hopper(with_zero_points):
    source = float8_layers(with_zero_points)
    assert kinds(compile_without_gpu(source)) == {"scaled_conv": 1, "scaled_matmul": 1}
    assert kinds(compile_without_gpu(source, architecture=80)) == {"conv": 1, "matmul": 1}


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_float8_pairs_around_layers_match_the_reference(device):
    """Tensor cores keep about 14 bits of each sum."""
    source, x = float8_layers(True), floats(2, 32, 9, 11)
    expected = ReferenceEvaluator(source).run(None, {"x": x})[0]
    assert relative_error(castiron.compile(source, device=device)(x), expected) < (
        2e-3 if device == "cuda" else 1e-5
    )


def after_a_quantized_layer(body, **weights):
    """`body` makes `t` from the layer's result `p`."""
    text = f"""g (float[N,64] x) => (float[N,1] y) {{
        {pair("x")}
        matrix = DequantizeLinear(w, s)
        [layer] p = MatMul(x_dq, matrix)
        {body}
        y = ReduceMean(t, last)
    }}"""
    quantized = {"w": codes(np.int8, 64, 64), "s": np.float32(0.02), "z": np.int8(0)}
    return model(text, last=np.array([1]), **quantized, **weights)


def stored_dtype(source, folder, capsys, *flags):
    """Of the first scaled product's result, under fp16 on an H100."""
    onnx.save(source, path := folder / "m.onnx")
    assert main(["inspect", str(path), "--arch=sm_90", "--precision=fp16", "--stage=kernels", *flags]) == 0
    return re.search(r"scaled_matmul -> b\d+ \(temporary (\w+)\)", capsys.readouterr().out)[1]


@pytest.mark.parametrize("operator", ["Add", "Mul"])
@pytest.mark.parametrize(("size", "dtype"), [(2, "float16"), (2e5, "float32")])
def test_a_constant_beyond_halves_keeps_a_scaled_product_wide(operator, size, dtype, tmp_path, capsys):
    source = after_a_quantized_layer(f"t = {operator}(p, c)", c=np.linspace(size / 2, size, 64, dtype="f"))
    assert stored_dtype(source, tmp_path, capsys) == dtype


def test_keep_fp32_finds_a_scaled_product_that_has_taken_in_its_bias(tmp_path, capsys):
    source = after_a_quantized_layer("t = Add(p, c)", c=floats(64))
    assert stored_dtype(source, tmp_path, capsys, "--keep-fp32=layer") == "float32"


def test_a_scale_that_a_call_computes_gives_an_integer_product():
    text = """g (float[N,64] x) => (float[N,64] y) {
        a = MatMul(x, u)
        q, scale, zero = DynamicQuantizeLinear(a)
        d = DequantizeLinear(q, scale, zero)
        matrix = DequantizeLinear<axis=1>(w, ws)
        y = MatMul(d, matrix)
    }"""
    source = model(text, u=floats(64, 64), w=codes(np.int8, 64, 64), ws=scales(64))
    assert kinds(compile_without_gpu(source, precision="fp16"))["integer_matmul"] == 1
