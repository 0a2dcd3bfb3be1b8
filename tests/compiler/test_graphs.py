"""Every test graph, on every back end, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import castiron
from castiron import _core
from tests.support.devices import (
    DEVICES,
    TUNED_DEVICES,
    assert_one_engine_matches,
    assert_same,
    compile_without_gpu,
    needs_gpu,
    oracle,
    relative_error,
)
from tests.support.graphs import CASES
from tests.support.graphs.building import RETYPED, normal, retyped
from tests.support.graphs.building import model as parsed

HALVES = {"float16": (np.float16, 4e-3), "bfloat16": (ml_dtypes.bfloat16, 3e-2)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_one_engine_matches_at_every_shape(name, device):
    assert_one_engine_matches(*CASES[name](), device)


def reverse_nodes(owner):
    for node in owner.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                reverse_nodes(attribute.g)
    owner.node.reverse()


@pytest.mark.parametrize("name", CASES)
def test_nodes_may_come_in_any_order(name):
    model, feeds = CASES[name]()
    expected = oracle(model)(feeds[0])
    for owner in (model.graph, *model.functions):
        reverse_nodes(owner)
    assert_same(castiron.compile(model, device="cpu").run(feeds[0]), expected)


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", RETYPED)
def test_model_in_halves_is_close_to_float32(name, half, device):
    dtype, limit = HALVES[half]
    model, feeds = RETYPED[name]()
    engine, expected = castiron.compile(retyped(model, dtype), device=device), oracle(model)
    for feed in feeds:
        narrow = {key: x.astype(dtype) if x.dtype == np.float32 else x for key, x in feed.items()}
        results = engine.run(narrow)
        for key, wanted in expected({key: x.astype(feed[key].dtype) for key, x in narrow.items()}).items():
            assert results[key].dtype == dtype
            assert relative_error(results[key], wanted) <= limit, key


def with_weights_as_inputs(model):
    """Takes the weights out of the model, and gives them."""
    weights = [weight for weight in model.graph.initializer if weight.dims]
    for weight in weights:
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )
        model.graph.initializer.remove(weight)
    return {weight.name: onnx.numpy_helper.to_array(weight) for weight in weights}


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 1e-5), (np.float16, 4e-3)])
@pytest.mark.parametrize(
    "name", [name for name in RETYPED if name.startswith(("dense_layer", "convolution"))]
)
def test_weights_may_come_with_each_call(name, dtype, limit, device):
    model, feeds = RETYPED[name]()
    weights = with_weights_as_inputs(model)
    engine, expected = castiron.compile(retyped(model, dtype), device=device), oracle(model)
    for scale, feed in enumerate(feeds, 1):
        feed = {
            key: x.astype(dtype) for key, x in (feed | {key: w / scale for key, w in weights.items()}).items()
        }
        wanted = expected({key: x.astype(np.float32) for key, x in feed.items()})["y"]
        assert relative_error(engine.run(feed)["y"], wanted) <= limit


@needs_gpu
@pytest.mark.parametrize(("precision", "limit"), [("tf32", 4e-3), ("fp16", 4e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("name", RETYPED)
def test_reduced_precision_is_close_and_keeps_dtypes(name, precision, limit):
    model, feeds = RETYPED[name]()
    engine, expected = castiron.compile(model, device="cuda", precision=precision), oracle(model)
    feed = feeds[-1]
    results = engine.run(feed)
    for key, wanted in expected(feed).items():
        assert results[key].dtype == np.float32
        assert relative_error(results[key], wanted) <= limit, key


@pytest.mark.parametrize(("depth", "columns"), [(7, 5), (301, 70), (1024, 600)])
def test_a_cpu_with_amx_rounds_a_matmuls_operands_in_bf16_and_any_other_does_not(depth, columns):
    w, bias = normal(0)(depth, columns), normal(1)(columns)
    text = f"g (float[N,{depth}] x) => (float[N,{columns}] y) {{ [layer] h = MatMul(x, w)\n y = Add(h, b) }}"
    source, has_amx = parsed(text, w=w, b=bias), "AMX" in _core.cpu()[0]
    for keep_fp32 in ([], ["lay*"]):
        engine = castiron.compile(source, device="cpu", precision="bf16", keep_fp32=keep_fp32)
        dtype = ml_dtypes.bfloat16 if has_amx and not keep_fp32 else np.float32
        for rows in (1, 17, 300):
            x = normal(rows)(rows, depth)
            expected = x.astype(dtype).astype(np.float64) @ w.astype(dtype).astype(np.float64) + bias
            assert relative_error(engine(x), expected) < 1e-5


@pytest.mark.parametrize("name", CASES)
def test_cuda_kernels_compile(name):
    assert compile_without_gpu(*CASES[name]()).report.compilations > 0


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", ["encoder_layer", "squeeze_and_excite_block", "convolution_padded"])
def test_cuda_kernels_compile_for_tf32(name, architecture):
    assert (
        compile_without_gpu(CASES[name]()[0], architecture=architecture, precision="tf32").report.kernels > 0
    )


@pytest.mark.parametrize(("half", "architecture"), [("float16", 90), ("bfloat16", 80)])
@pytest.mark.parametrize("name", RETYPED)
def test_cuda_kernels_compile_for_halves(name, half, architecture):
    model = retyped(RETYPED[name]()[0], HALVES[half][0])
    assert compile_without_gpu(model, architecture=architecture).report.kernels > 0
