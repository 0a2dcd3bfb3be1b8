"""A layer norm beside a transpose or a pad stays one kernel, over contiguous rows."""

import pytest

import castiron
from tests.support.devices import TUNED_DEVICES, assert_one_engine_matches
from tests.support.graphs.building import i64, model, normal

r = normal(5)
NORM = "LayerNormalization<axis=-1>"
# The nodes, and how many norms they have.
MODELS = {
    "transposed_after": (f"n = {NORM}(x, scale)  y = Transpose<perm=[0,2,1]>(n)", 1),
    "padded_after": (f"n = {NORM}(x, scale)  y = Pad(n, pads)", 1),
    "token_mixing": (
        f"""n = {NORM}(x, scale)  across = Transpose<perm=[0,2,1]>(n)  mixed = MatMul(across, tokens)
        back = Transpose<perm=[0,2,1]>(mixed)  stream = Add(x, back)
        m = {NORM}(stream, scale)  step = MatMul(m, channels)  y = Add(stream, step)""",
        2,
    ),
    "transposed_before": (
        f"""across = Transpose<perm=[0,2,1]>(x)  mixed = MatMul(across, tokens)
        back = Transpose<perm=[0,2,1]>(mixed)  n = {NORM}(back, scale)  y = MatMul(n, channels)""",
        1,
    ),
}


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_each_norm_is_one_reduction(name, device):
    nodes, norms = MODELS[name]
    weights = {
        "scale": r(72),
        "tokens": r(35, 35) / 6,
        "channels": r(72, 72) / 8,
        "pads": i64([0, 1, 0, 0, 2, 0]),
    }
    graph = model(f"g (float[N,35,72] x) => (float[N,?,?] y) {{ {nodes} }}", **weights)
    assert_one_engine_matches(graph, [{"x": r(n, 35, 72)} for n in (1, 5)], device)
    assert castiron.compile(graph, device=device).report.kernel_kinds["reduction"] == norms
