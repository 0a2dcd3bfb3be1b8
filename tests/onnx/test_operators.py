"""Each op's attributes and optional inputs, on symbolic sizes, against ONNX Runtime or NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from onnx.reference import ReferenceEvaluator

import castiron
from tests.onnx.operators import NEWEST, NODES
from tests.onnx.operators.building import node
from tests.onnx.operators.classical import tree_ensemble, voting_forest
from tests.onnx.operators.fused import FUSED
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
from tests.support.graphs.building import f32, i32, i64, normal, retyped

ONE_OF_EACH = list({name.split("-")[0]: name for name in NODES}.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NODES)
def test_one_engine_matches_at_every_shape(name, device):
    assert_one_engine_matches(*NODES[name](), device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NEWEST)
def test_matches_the_reference_where_onnxruntime_cannot_run(name, device):
    model, feeds = NEWEST[name]
    engine, reference = castiron.compile(model, device=device), ReferenceEvaluator(model)
    for feed in feeds:
        assert_same(
            engine.run(feed), dict(zip(reference.output_names, reference.run(None, feed), strict=True))
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FUSED)
def test_a_fused_op_matches_the_ops_that_it_stands_for(name, device):
    model, feeds, spelled = FUSED[name]
    engine, expected = castiron.compile(model, device=device), oracle(spelled)
    for feed in feeds:
        assert_same(engine.run(feed), expected(feed))


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize(
    ("dtype", "limit"), [(np.float16, 4e-3), (ml_dtypes.bfloat16, 4e-2), (np.float64, 1e-5)]
)
@pytest.mark.parametrize(
    "name",
    [
        "attention-1-bool-0.0", "conv_transpose-(2,2)-(2,3)-2", "det", "grid_sample-cubic-zeros-0-2", "lrn-3",
        "ms_group_query_attention-rotary-0", "recurrence-LSTM-bidirectional-1",
        "resize_filter-cubic-1-1-sizes", "roi_align-avg-0-16", "stft-1-1",
    ],
)  # fmt: skip
def test_other_float_types_are_close_to_float32(name, dtype, limit, device):
    model, feeds = NODES[name]()
    feed = {key: x.astype(dtype) if x.dtype == np.float32 else x for key, x in feeds[1].items()}
    results = castiron.compile(retyped(model, dtype), device=device).run(feed)
    for key, wanted in oracle(model)({key: x.astype(feeds[1][key].dtype) for key, x in feed.items()}).items():
        assert results[key].dtype == dtype
        assert relative_error(results[key], wanted) <= limit, key


@needs_gpu
@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "name", ["matmul_integer-uint8-700", "conv_integer-1-64", "conv_integer_of_large_images-28-1"]
)
def test_reduced_precision_leaves_integer_products_exact(name, precision):
    model, feeds = NODES[name]()
    assert_same(
        castiron.compile(model, device="cuda", precision=precision).run(feeds[0]), oracle(model)(feeds[0])
    )


@pytest.mark.parametrize("device", DEVICES)
def test_lstm_over_no_tokens_gives_no_outputs(device):
    model, feeds = NODES["recurrence-LSTM-bidirectional-0"]()
    results = castiron.compile(model, device=device).run({"x": feeds[1]["x"][:0]})
    zeros = np.zeros((2, 4, 4), np.float32)
    assert_same(results, {"y": np.zeros((0, 2, 4, 4), np.float32), "h": zeros, "c": zeros})


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_cuda_kernels_compile(name):
    assert compile_without_gpu(*NODES[name]()).report.compilations > 0


TRANSFORMS = {(0, 0): np.fft.fft, (1, 0): np.fft.ifft, (0, 1): np.fft.rfft, (1, 1): np.fft.irfft}


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize(("inverse", "onesided"), TRANSFORMS)
@pytest.mark.parametrize("lengths", [[1, 7, 20, 601], [1200], [1031]], ids=["symbolic", "composite", "prime"])
def test_dft_matches_numpy(lengths, inverse, onesided, device):
    parts = 1 if onesided and not inverse else 2
    feeds = [{"x": normal(n)(2, n * 3 // 4 + 2, 3, parts), "n": i64(n)} for n in lengths]
    length = "n" if len(lengths) > 1 else i64(lengths[0])
    model, given = node("DFT", ["x", length, i64(1)], feeds, inverse=inverse, onesided=onesided)
    engine = castiron.compile(model, device=device)
    for feed, n in zip(given, lengths, strict=True):
        wanted = TRANSFORMS[inverse, onesided](feed["x"].astype(np.float64) @ np.array([1, 1j][:parts]), n, 1)
        stacked = np.stack([wanted.real, wanted.imag] if np.iscomplexobj(wanted) else [wanted], -1)
        assert relative_error(engine(**feed), stacked) < 2e-6


@pytest.mark.parametrize("device", DEVICES)
def test_stft_of_a_nearly_flat_signal_has_a_phase_in_every_bin(device):
    """Vocoders divide one part by the other to get the phase, and 0 / 0 would make all their sound NaN."""
    x = 0.3 + normal(0)(1, 5000, 1) * 1e-7
    model, _ = node("STFT", ["x", i64(5), f32(np.hanning(21)[:-1]), i64(20)], [{"x": x}])
    assert castiron.compile(model, device=device)(x).any(-1).all()


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_stft_with_a_long_window_matches_numpy(device):
    x, window = normal(0)(1, 2000, 1), normal(1)(600)
    model, _ = node("STFT", ["x", i64(150), window, i64(600)], [{"x": x}])
    wanted = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x.ravel(), 600)[::150] * window)
    result = castiron.compile(model, device=device)(x)[0]
    assert relative_error(result, np.stack([wanted.real, wanted.imag], -1)) < 2e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("coordinates", "rounding", "size", "length"),
    [
        ("half_pixel", "round_prefer_floor", 14, 19),
        ("half_pixel", "round_prefer_ceil", 20, 6),
        ("asymmetric", "round_prefer_ceil", 7, 2),
    ],
)
def test_nearest_resize_sees_a_tie_that_float32_just_misses(coordinates, rounding, size, length, device):
    x = np.arange(size, dtype=np.float32)
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    model, _ = node("Resize", ["x", None, None, i64([length])], [{"x": x}], **attributes)
    shift = 0.5 if coordinates == "half_pixel" else 0
    exact = (np.arange(length) + shift) * size / length - shift
    wanted = np.ceil(exact - 0.5) if rounding == "round_prefer_floor" else np.floor(exact + 0.5)
    np.testing.assert_array_equal(castiron.compile(model, device=device)(x), wanted.clip(0, size - 1))


@pytest.mark.parametrize("scale", [0.6, 1 / 3, 1.5])
def test_resize_by_a_simple_fraction_needs_one_variant(scale):
    model, feeds = node(
        "Resize", ["x", None, f32([1, scale])], [{"x": normal(n)(1, n)} for n in range(3, 40)]
    )
    engine, expected = castiron.compile(model, device="cpu"), oracle(model)
    for feed in feeds:
        assert_same(engine.run(feed), expected(feed))
    assert engine.report.compilations == 1


@pytest.mark.parametrize(
    ("equation", "complaint"),
    [
        ("ij", "a term for each of 2"),
        ("ijk,jk", "does not fit"),
        ("i?,jk", "letters and one ellipsis"),
        ("ij,jk->iz", "no operand has"),
        ("ij,jk->ii", "a letter twice"),
        ("ij,ik->jk", "do not broadcast"),
    ],
)
def test_einsum_explains_a_bad_equation(equation, complaint):
    model, _ = node("Einsum", ["a", "b"], [{"a": normal(0)(2, 3), "b": normal(0)(3, 4)}], equation=equation)
    with pytest.raises(castiron.ModelError, match=complaint):
        castiron.compile(model, device="cpu")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tensor_scatter-linear", {"at": i64([7])}),
        ("roi_align-avg-2-16", {"at": i64([1])}),
        ("reverse_sequence-0", {"lengths": i64([9])}),
        ("stft-1-1", {"step": i64(0)}),
        ("loss-NegativeLogLikelihoodLoss-sum", {"target": i64([[0, 4]])}),
    ],
)
def test_position_out_of_range_is_an_input_error(name, change):
    model, feeds = NODES[name]()
    with pytest.raises(castiron.InputError):
        castiron.compile(model, device="cpu").run(feeds[0] | change)


@pytest.mark.parametrize("device", DEVICES)
def test_a_huge_box_costs_no_more_than_the_image(device):
    model, feeds = NODES["roi_align-avg-0-16"]()
    engine, feed = castiron.compile(model, device=device), feeds[0] | {"x": np.ones_like(feeds[0]["x"])}
    near, huge = (engine.run(feed | {"boxes": f32([[0, 0, right, 5]])})["y"] for right in (1e4, 1e12))
    assert_same({"y": near}, oracle(model)(feed | {"boxes": f32([[0, 0, 1e4, 5]])}))
    assert near.max() > 0
    np.testing.assert_allclose(huge * 1e8, near, rtol=0.01)


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_a_long_transform_serves_powers_of_two_and_other_lengths(device):
    signals = [normal(0)(2, length, 1) for length in (1024, 1500, 4096, 2048 + 1)]
    model, _ = node("DFT", ["x"], [{"x": x} for x in signals], opset=17)
    engine = castiron.compile(model, device=device)
    for x in signals:
        spectrum = np.fft.fft(x[..., 0].astype(np.float64))
        assert relative_error(engine.run({"x": x})["y"], np.stack([spectrum.real, spectrum.imag], -1)) < 1e-5


@pytest.mark.parametrize(
    ("name", "change"),
    [("rotary_embedding-0-0", {"x": f32(1)}), ("recurrence-RNN-forward-1", {"lengths": i32(4)})],
)
def test_missing_axis_is_reported(name, change):
    model, feeds = NODES[name]()
    for port in model.graph.input:
        port.type.tensor_type.ClearField("shape")
    with pytest.raises(castiron.Error, match=r"to have an axis|axis 1 is out of range"):
        castiron.compile(model, device="cpu").run(feeds[0] | change)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("opset", "alpha"), [(28, 25 / 46), (29, 0.54)])
def test_a_hamming_window_has_the_coefficients_of_its_opset(opset, alpha, device):
    model, feeds = node("HammingWindow", ["n"], [{"n": i32(10)}], opset=opset)
    expected = alpha - (1 - alpha) * np.cos(2 * np.pi * np.arange(10) / 10)
    assert_same(castiron.compile(model, device=device).run(feeds[0]), {"y": f32(expected)})


@pytest.mark.parametrize("device", DEVICES)
def test_gemm_and_mean_variance_normalization_follow_opset_29(device):
    x, w = normal(0)(2, 3, 4), normal(1)(3, 5)
    model, _ = node("Gemm", ["x", w], [{"x": x}], opset=29, transA=1)
    assert_same(castiron.compile(model, device=device).run({"x": x}), {"y": x.swapaxes(1, 2) @ w})
    model, _ = node("MeanVarianceNormalization", ["x"], [{"x": x}], opset=29, axes=[0, 1, 2], epsilon=0.5)
    del next(found for found in model.graph.node[0].attribute if found.name == "axes").ints[:]
    assert_same(castiron.compile(model, device=device).run({"x": x}), {"y": (x - x.mean()) / (x.std() + 0.5)})


def test_group_query_attention_makes_up_no_keys():
    model, feeds = NODES["ms_group_query_attention-plain-0"]()
    engine, feed = castiron.compile(model, device="cpu"), feeds[2]
    with pytest.raises(castiron.InputError, match="total_sequence_length"):
        engine.run(feed | {"last": i32([8]), "total": i32(9)})


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [7, 0, 0]}, "has no node 7"),
        ({"nodes_featureids": [4, 0, 0]}, "reads feature 4"),
        ({"nodes_values": [1.0]}, "'nodes_values' has 1 elements"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown mode"),
        ({"target_ids": [0, 1]}, "weighs target 1"),
        ({"target_ids": [1, 0], "target_nodeids": [0, 2]}, "weighs target 1"),
    ],
)
def test_a_malformed_tree_is_explained(change, complaint):
    stump = {
        "nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"], "nodes_values": [1.0, 0, 0],
        "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0], "target_treeids": [0, 0],
        "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0], "n_targets": 1,
    }  # fmt: skip
    model, _ = node("ml.TreeEnsembleRegressor", ["x"], [{"x": normal(0)(2, 4)}], **stump | change)
    with pytest.raises(castiron.ModelError, match=complaint):
        castiron.compile(model, device="cpu")


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("trees", [10, 50, 100])
def test_tied_votes_go_to_the_first_class(trees, classes, device):
    """As in scikit-learn. In ONNX Runtime it depends on the order of its sums, and so on its threads."""
    model, feeds = voting_forest(classes, trees)
    results, shares = castiron.compile(model, device=device).run(feeds[1]), oracle(model)(feeds[1])["p"]
    votes = np.round(shares * trees)
    assert (np.sort(votes)[:, -1] == np.sort(votes)[:, -2]).any()
    assert_same(results, {"l": votes.argmax(1), "p": shares})


@pytest.mark.parametrize("transform", [1, 2], ids=["softmax", "logistic"])
def test_a_tree_ensemble_numbers_its_transforms_as_specified(transform):
    """ONNX Runtime takes the first for the logistic function."""
    model, feeds = tree_ensemble(np.float32, 1, transform)
    odds = np.exp(oracle(tree_ensemble(np.float32, 1)[0])(feeds[1])["y"])
    expected = odds / (odds.sum(1, keepdims=True) if transform == 1 else 1 + odds)
    assert_same(castiron.compile(model, device="cpu").run(feeds[1]), {"y": expected})


def test_a_chain_of_equalities_is_not_copied_without_end():
    links = list(range(200))
    model, _ = node(
        "ml.TreeEnsemble", ["x"], [{"x": normal(0)(2, 1)}], n_targets=1, tree_roots=links,
        nodes_modes=from_array(np.full(200, 4, np.uint8)), nodes_featureids=[0] * 200,
        nodes_splits=from_array(np.float32(links)), nodes_truenodeids=[0] * 200,
        nodes_trueleafs=[1] * 200, nodes_falsenodeids=[*links[1:], 0], nodes_falseleafs=[0] * 199 + [1],
        leaf_targetids=[0], leaf_weights=from_array(np.ones(1, np.float32)),
    )  # fmt: skip
    with pytest.raises(castiron.UnsupportedError, match="chain of equalities"):
        castiron.compile(model, device="cpu")


@pytest.mark.parametrize(
    ("shape", "attributes", "complaint"),
    [
        ((2, 48, 8), {"block_size": 24}, "packed for CUDA"),
        ((2, 16, 24), {"block_size": 24, "weights_prepacked": 1}, "weights_prepacked"),
        ((2, 16, 24), {"block_size": 32}, "48 features are not 2 blocks of 32"),
    ],
)
def test_experts_of_another_layout_are_refused(shape, attributes, complaint):
    r = normal(0)
    layers = [np.zeros(shape, np.uint8), r(2, 16, 2), None, np.zeros((2, 48, 8), np.uint8), r(2, 48)]
    model, _ = node("ms.QMoE", ["x", "logits", *layers], [{"x": r(3, 48), "logits": r(3, 2)}], **attributes)
    with pytest.raises(castiron.Error, match=complaint):
        castiron.compile(model, device="cpu")


def test_square_experts_of_halves_must_say_that_they_are_plain():
    r = normal(0)
    layers = [np.full((2, 16, 8), 0x9A, np.uint8), r(2, 16).astype(np.float16), None] * 2
    feed = {"x": r(3, 16).astype(np.float16), "logits": r(3, 2).astype(np.float16)}
    unsaid, _ = node("ms.QMoE", ["x", "logits", *layers[:-1]], [feed], k=1, activation_type="relu")
    with pytest.raises(castiron.UnsupportedError, match="all square"):
        castiron.compile(unsaid, device="cpu")
    unsaid.graph.node[0].attribute.append(onnx.helper.make_attribute("weights_prepacked", 0))
    x, chosen, levels = feed["x"].astype("f"), feed["logits"].argmax(1), np.tile([2, 1], 8)
    hidden = np.maximum((x @ levels)[:, None] * layers[1][chosen], 0)
    expected = (hidden @ levels)[:, None] * layers[1][chosen]
    np.testing.assert_allclose(castiron.compile(unsaid, device="cpu")(**feed), expected, rtol=1e-2)


def test_an_encoder_that_must_know_every_category_refuses_another():
    model, feeds = NODES["ml_one_hot_encoder-0"]()
    with pytest.raises(castiron.InputError):
        castiron.compile(model, device="cpu").run({"x": feeds[0]["x"] + 9})
