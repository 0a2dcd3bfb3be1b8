"""`quantize`, `calibration` and `keep_float`."""

import json
import logging

import ml_dtypes
import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import castiron
from castiron._runtime.quantization import MODES, Quantizer
from castiron._tools.cli import main
from tests.support.devices import DEVICES, TUNED_DEVICES, compile_without_gpu, oracle, relative_error
from tests.support.graphs.building import model
from tests.support.graphs.kernels import residual_mlp

# About twice what rounding two layers of normal weights costs.
LIMITS = {"int8": 0.03, "int8_weights": 0.02, "fp8": 0.08, "fp8_weights": 0.08, "int4_weights": 0.2}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def mlp_weights(seed=0):
    return {"w": normal(seed, 100, 192) / 10, "v": normal(seed + 1, 70, 192) / 14, "b": normal(seed + 2, 70)}


def mlp(**weights):
    text = """g (float[N,100] x) => (float[N,70] y) {
        [body] h = MatMul(x, w)
        a = Relu(h)
        [head] y = Gemm<transB=1>(a, v, b)
    }"""
    return model(text, **mlp_weights() | weights)


def convnet():
    text = """g (float[N,3,H,W] x) => (float[N,24,H,W] y) {
        [first] a = Conv<pads=[1,1,1,1]>(x, w)
        n = BatchNormalization(a, gain, shift, shift, variance)
        r = Relu(n)
        [depthwise] d = Conv<pads=[1,1,1,1], group=32>(r, taps)
        [last] y = Conv(d, v)
    }"""
    channels = {"gain": normal(1, 32), "shift": normal(2, 32), "variance": np.abs(normal(3, 32)) + 1}
    return model(
        text, w=normal(0, 32, 3, 3, 3), taps=normal(4, 32, 1, 3, 3), v=normal(5, 24, 32, 1, 1), **channels
    )


def feeds(*shape, count=4):
    return [{"x": normal(10 + seed, *shape)} for seed in range(count)]


def error_of(engine, source, feed):
    return relative_error(engine.run(feed)["y"], oracle(source)(feed)["y"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_rounds_and_stays_close(mode, device):
    engine = castiron.compile(mlp(), device=device, quantize=mode)
    for rows in (1, 20):
        assert 1e-3 < error_of(engine, mlp(), {"x": normal(rows, rows, 100)}) < LIMITS[mode]
    assert engine.report.quantize == mode and set(engine.report.quantized) == {"body", "head"}


def as_quantized(w, mode):
    source = model("g (float[N,64] x) => (float[N,48] y) { y = Gemm<transB=1>(x, w) }", w=w)
    return castiron.compile(source, device="cpu", quantize=mode)(np.eye(64, dtype=np.float32)).T


@pytest.mark.parametrize(("mode", "largest"), [("int8_weights", 127), ("fp8_weights", 448)])
def test_weights_get_their_nearest_codes(mode, largest):
    w = normal(0, 48, 64) * np.logspace(-5, 0, 64, dtype=np.float32)
    step = np.abs(w).max(1, keepdims=True).astype(bfloat16).astype(np.float32) / largest
    levels = np.clip(w / step, -largest, largest)
    nearest = np.rint(levels) if largest == 127 else levels.astype(float8_e4m3fn).astype(np.float32)
    np.testing.assert_allclose(as_quantized(w, mode), nearest * step, rtol=1e-6)


def test_four_bits_are_closer_than_rounding_over_each_groups_range():
    w = normal(0, 48, 64)
    w[0], w[1, :32] = 0, 3
    found = as_quantized(w, "int4_weights")
    groups = w[2:].reshape(-1, 32)
    step = np.ptp(groups, axis=1, keepdims=True) / 15
    assert relative_error(found[2:], w[2:]) < 0.95 * relative_error(np.rint(groups / step) * step, groups)
    np.testing.assert_allclose(found[:2, :32], w[:2, :32], rtol=1e-6)
    assert max(len(np.unique(group)) for group in found.reshape(-1, 32)) == 16


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_calibration_quantizes_convolutions_and_the_report_says_what_is_left(device):
    batches = feeds(4, 3, 12, 12)
    engine = castiron.compile(convnet(), device=device, quantize="int8", calibration=iter(batches))
    assert 1e-3 < error_of(engine, convnet(), {"x": normal(0, 1, 3, 9, 14)}) < 0.04
    report = engine.report
    assert set(report.quantized) == {"first", "last"}
    assert report.not_quantized == {"depthwise": "it is a grouped or depthwise convolution"}
    assert report.kernel_kinds.get("integer_conv") == (2 if device == "cpu" else None)
    assert ("does not speed up" in str(report)) == (device == "cuda")
    uncalibrated = castiron.compile(convnet(), device=device, quantize="int8").report
    assert uncalibrated.not_quantized["first"] == "a convolution needs calibration"


@pytest.mark.parametrize("glob", ["*head*", "v"])
def test_keep_float_takes_nodes_and_weights(glob):
    report = castiron.compile(mlp(), device="cpu", quantize="int8", keep_float=[glob]).report
    assert report.not_quantized == {"head": "keep_float names it"}
    assert (report.kernel_kinds["integer_matmul"], report.kernel_kinds["matmul"]) == (1, 1)


def test_smoothing_tames_an_outlying_channel():
    gains = np.where(np.arange(100) % 40 == 0, 100, 1).astype(np.float32)
    source = mlp(w=mlp_weights()["w"] / gains[:, None])
    batches = [{"x": feed["x"] * gains} for feed in feeds(64, 100)]
    plain, smoothed = (
        castiron.compile(
            source, device="cpu", quantize=castiron.Quantization("int8", smoothing=on), calibration=batches
        )
        for on in (False, True)
    )
    assert error_of(smoothed, source, batches[0]) < error_of(plain, source, batches[0]) / 3
    loaded = castiron.load(smoothed.to_bytes(), device="cpu")
    np.testing.assert_array_equal(loaded.run(batches[0])["y"], smoothed.run(batches[0])["y"])


def test_features_that_few_rows_happened_to_show_are_not_smoothed():
    def features(seed, fired):
        return {
            "x": np.abs(normal(seed, 8, 100)) * np.where(np.arange(100) // 5 == fired, 100, 1).astype("f")
        }

    engine = castiron.compile(
        mlp(), device="cpu", quantize="int8", calibration=[features(0, 0), features(1, 1)]
    )
    assert error_of(engine, mlp(), features(0, 2)) < 2 * LIMITS["int8"]


def test_a_percentile_leaves_out_a_rare_value():
    batches = feeds(64, 100)
    batches[0]["x"][0, 0] = 500
    whole, clipped = (
        castiron.compile(
            mlp(),
            device="cpu",
            quantize=castiron.Quantization("int8", percentile=percentile, smoothing=False),
            calibration=batches,
        )
        for percentile in (100, 99.5)
    )
    assert error_of(clipped, mlp(), batches[1]) < error_of(whole, mlp(), batches[1]) / 3


def test_calibration_reaches_a_loop_and_leaves_the_state_at_its_start():
    source = model(
        """g (float[N,16] x, float[1] calls) => (float[N,16] y, float[1] next) {
            next = Add(calls, one)
            y = Loop(count, yes, x) <body = b (int64 i, bool go, float[N,16] h)
                                            => (bool again, float[N,16] out) {
                again = Identity(go)
                [step] product = MatMul(h, w)
                out = Tanh(product)
            }>
        }""",
        w=normal(0, 16, 16) / 4,
        one=np.float32([1]),
        count=np.array(3),
        yes=np.array(True),
    )
    batches = feeds(32, 16)
    engine = castiron.compile(
        source, device="cpu", states={"calls": "next"}, quantize="int8", calibration=batches
    )
    assert engine.state["calls"] == 0
    assert list(engine.report.quantized.values()) == ["int8, calibrated"]
    expected = oracle(source)(batches[0] | {"calls": np.float32([0])})["y"]
    assert 1e-3 < relative_error(engine.run(batches[0])["y"], expected) < 0.06


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "calibration is empty"),
        ({"x": normal(0, 2, 100)}, "iterable of inputs"),
        (7, "iterable of inputs"),
        ([normal(0, 2, 100), normal(0, 0, 100)], "batch 2: it is empty"),
        ([np.full((2, 100), np.nan, np.float32)], "batch 1: .* has a NaN"),
        ([np.full((2, 100), np.inf, np.float32)], "batch 1: .*layer 'w' came to inf"),
        ([normal(0, 2, 99)], r"batch 1: input 'x' has shape \[2, 99\]"),
        ([{"z": normal(0, 2, 100)}], "batch 1: .*'z'"),
    ],
)
def test_bad_calibration_data_is_named(calibration, message):
    with pytest.raises(castiron.InputError, match=message):
        castiron.compile(mlp(), device="cpu", quantize="int8", calibration=calibration)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "int4_weights"),
        ({"calibration": []}, "calibration needs quantize"),
        ({"keep_float": ["w"]}, "keep_float needs quantize"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(castiron.InputError, match=message):
        castiron.compile(mlp(), **options)


def test_progress_is_logged(caplog):
    with caplog.at_level(logging.INFO, "castiron"):
        castiron.compile(mlp(), device="cpu", quantize="int8", calibration=feeds(2, 100))
    assert "calibrated on batch 4 of 4" in caplog.text


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_a_file_is_packed_and_both_engines_refit(mode, device):
    options = {"device": device, "quantize": mode, "calibration": feeds(16, 100) if mode == "int8" else None}
    engine, x = castiron.compile(mlp(), **options), normal(0, 5, 100)
    content = engine.to_bytes()
    assert len(content) < len(castiron.compile(mlp(), device="cpu").to_bytes()) * (
        0.2 if "4" in mode else 0.29
    )
    loaded = castiron.load(content, device=device)
    np.testing.assert_array_equal(loaded(x), engine(x))
    assert loaded.weights == engine.weights and loaded.to_bytes() == content
    new = mlp_weights(7)
    for each in (engine, loaded):
        compilations = each.report.compilations
        each.refit(new)
        assert error_of(each, mlp(**new), {"x": x}) < 2 * LIMITS[mode]
        assert each.report.compilations == compilations
    np.testing.assert_array_equal(castiron.load(loaded.to_bytes(), device=device)(x), engine(x))


def test_filters_come_back_from_a_file_in_their_own_order():
    batches = feeds(2, 3, 8, 8)
    engine = castiron.compile(convnet(), device="cpu", quantize="int8", calibration=batches)
    loaded = castiron.load(engine.to_bytes(), device="cpu")
    np.testing.assert_array_equal(loaded(batches[0]["x"]), engine(batches[0]["x"]))


def test_a_weight_that_is_also_read_as_float_is_saved_whole():
    table = normal(0, 50, 32)
    text = (
        "g (int64[N] ids) => (float[N,32] e, float[N,50] y) { e = Gather(t, ids) y = Gemm<transB=1>(e, t) }"
    )
    engine = castiron.compile(model(text, t=table), device="cpu", quantize="int4_weights")
    found = castiron.load(engine.to_bytes(), device="cpu")(np.arange(50))
    np.testing.assert_array_equal(found[0], table)
    np.testing.assert_array_equal(found[1], engine(np.arange(50))[1])


def test_a_weight_that_a_later_stage_reads_is_saved_whole():
    table = normal(0, 50, 32)
    text = """g (float[N,32] x, int64[M] ids) => (float[N,50] y, float[K,32] e) {
        y = Gemm<transB=1>(x, t)
        distinct = Unique(ids)
        e = Gather(t, distinct)
    }"""
    engine = castiron.compile(model(text, t=table), device="cpu", quantize="int4_weights")
    found = castiron.load(engine.to_bytes(), device="cpu")(table, np.arange(50))
    np.testing.assert_array_equal(found[1], table)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_small_weights_that_meet_a_large_input_round_to_zero_and_stay_so_in_a_file(dtype):
    gains = np.where(np.arange(256) % 32 == 5, 100, 1)
    w, x = (normal(0, 200, 256) / gains).astype(dtype), np.eye(256, dtype=dtype)
    name = "float" if dtype is np.float32 else "float16"
    source = model(f"g ({name}[N,256] x) => ({name}[N,200] y) {{ y = Gemm<transB=1>(x, w) }}", w=w)
    engine = castiron.compile(source, device="cpu", quantize="int4_weights")
    assert relative_error(engine(x).T * gains, w * gains) < 0.3
    np.testing.assert_array_equal(castiron.load(engine.to_bytes(), device="cpu")(x), engine(x))


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_halves_of_one_sign_come_back_from_a_file_on_the_same_grid(name, dtype):
    w, x = np.abs(normal(0, 2000, 128)).astype(dtype), np.eye(128, dtype=dtype)
    source = model(f"g ({name}[N,128] x) => ({name}[N,2000] y) {{ y = Gemm<transB=1>(x, w) }}", w=w)
    engine = castiron.compile(source, device="cpu", quantize="int4_weights")
    np.testing.assert_array_equal(castiron.load(engine.to_bytes(), device="cpu")(x), engine(x))


def test_a_group_of_nearly_equal_weights_stays_near_them():
    weights = np.linspace(1, 1.002, 64 * 32, dtype=np.float32).reshape(32, 64)
    source = model("g (float[N,64] x) => (float[N,32] y) { y = Gemm<transB=1>(x, w) }", w=weights)
    engine = castiron.compile(source, device="cpu", quantize="int4_weights")
    np.testing.assert_allclose(engine(np.eye(64, dtype=np.float32)), weights.T, rtol=0.01)


def wide():
    return model(
        "g (float[N,1056] x) => (float[N,1001] y) { h = MatMul(x, w) y = Tanh(h) }",
        w=normal(0, 1056, 1001) / 60,
    )


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize(
    ("mode", "precision"), [("int4_weights", "fp16"), ("int8_weights", "exact"), ("fp8_weights", "bf16")]
)
def test_large_weights_stay_packed(mode, precision, device):
    engine = castiron.compile(wide(), device=device, precision=precision, quantize=mode)
    assert engine.report.kernel_kinds["quantized_matmul"] == 1
    for rows in (1, 6, 33):
        assert error_of(engine, wide(), {"x": normal(rows, rows, 1056)}) < LIMITS[mode] / 2


@pytest.mark.parametrize(("mode", "kind"), [("fp8_weights", "quantized_matmul"), ("int8", "matmul")])
def test_a_gpu_keeps_weights_packed_only_for_decoding(mode, kind):
    report = compile_without_gpu(wide(), quantization=Quantizer(mode).option).report
    assert report.kernel_kinds == {kind: 1}
    assert ("does not speed up" in str(report)) == (kind == "matmul")


@pytest.mark.parametrize(("depth", "is_rounded"), [(2048, True), (1024, False)])
def test_the_report_says_where_fp8_leaves_activations_float(depth, is_rounded):
    text = f"g (float[N,{depth}] x) => (float[N,512] y) {{ y = MatMul(x, w) }}"
    option = Quantizer("fp8").option
    source = model(text, w=normal(0, depth, 512))
    report = compile_without_gpu(source, quantization=option, precision="fp16").report
    assert ("activations stay float" in str(report)) != is_rounded


@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_a_gpu_rounds_a_calibrated_input_in_the_kernel_before(mode, tmp_path):
    engine = castiron.compile(residual_mlp(), device="cpu", quantize=mode, calibration=feeds(16, 256))
    engine.save(tmp_path / "m.iron")
    report = compile_without_gpu(tmp_path / "m.iron", precision="fp16").report
    # The first layer reads the caller's floats, so it gains nothing.
    assert report.kernel_kinds == {"map": 1, "matmul": 1, "reduction": 1, "scaled_matmul": 2}
    assert list(report.quantized.values()).count(f"{mode}, calibrated") == 2


def test_fp8_quantizes_convolutions_once_they_are_calibrated():
    report = castiron.compile(convnet(), device="cpu", quantize="fp8").report
    assert report.not_quantized["first"] == "a convolution needs calibration"
    engine = castiron.compile(convnet(), device="cpu", quantize="fp8", calibration=feeds(2, 3, 8, 8))
    assert set(engine.report.quantized) == {"first", "last"}
    assert 1e-3 < error_of(engine, convnet(), {"x": normal(0, 1, 3, 9, 14)}) < LIMITS["fp8"]


def test_verify_ranks_the_layers_and_suggests_keep_float():
    w = mlp_weights()["w"]
    w[::32] *= 100
    source, x = mlp(w=w), normal(0, 8, 100)
    x[:, ::32] = 0
    found = castiron.verify(source, {"x": x}, device="cpu", quantize="int4_weights")
    assert not found and list(found.layer_errors) == ["body", "head"] and found.keep_float == ["body"]
    assert "keep_float=['body']" in str(found) and "bug" not in str(found)
    assert castiron.verify(
        source, {"x": x}, device="cpu", quantize="int4_weights", keep_float=found.keep_float
    )


def test_verify_allows_a_step_in_a_model_that_comes_quantized():
    """The scale makes many sums ties, which float arithmetic and integers break differently."""
    source = model(
        """g (float[N,100] x) => (uint8[N,192] y) {
            q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            w = DequantizeLinear(codes, s)
            h = MatMul(d, w)
            y = QuantizeLinear(h, twice, z)
        }""",
        s=np.float32(0.3),
        twice=np.float32(0.18),
        z=np.uint8(128),
        codes=np.sign(normal(0, 100, 192)).astype(np.int8),
    )
    found = castiron.verify(source, {"x": normal(1, 16, 100)}, device="cpu")
    assert found and found.outputs[0].error == 1


def test_the_commands_quantize(tmp_path, capsys):
    path, folder, built = tmp_path / "m.onnx", tmp_path / "data", tmp_path / "m.iron"
    onnx.save(mlp(), path)
    folder.mkdir()
    batches = feeds(16, 100, count=2)
    np.savez(folder / "0.npz", **batches[0])
    np.save(folder / "1.npy", batches[1]["x"])
    flags = [str(path), "--device=cpu", "--quantize=int8", "--keep-float=head", "--calibration", str(folder)]
    assert main(["verify", *flags, "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["layer_errors"]) == ["body"]
    assert main(["inspect", *flags, "--stage=kernels"]) == 0
    assert "integer_matmul" in capsys.readouterr().out
    batches[0]["x"].tofile(tmp_path / "x.bin")
    trtexec = [
        f"--onnx={path}",
        "--device=cpu",
        "--int8",
        "--shapes=x:16x100",
        f"--loadInputs=x:{tmp_path}/x.bin",
    ]
    assert main(["trtexec", *trtexec, f"--saveEngine={built}", "--skipInference"]) == 0
    assert castiron.load(built, device="cpu").report.quantized == dict.fromkeys(
        ["body", "head"], "int8, calibrated"
    )
