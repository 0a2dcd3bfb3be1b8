"""On a GPU, a kernel also stores what a later loop would compute from its result."""

import numpy as np
import pytest

import castiron
from tests.support.devices import compile_without_gpu, needs_gpu, oracle, relative_error
from tests.support.graphs.building import model, normal


def between_layers(body, channels=32, **weights):
    """`body` makes `c` from the images `a` and `b`, of 16 channels each."""
    r = normal(0)
    text = f"""g (float[N,8,H,W] x) => (float[N,8,?,?] y) {{
        stem = Conv<pads=[1,1,1,1]>(x, w0)
        a = Relu(stem)
        branch = Conv<pads=[1,1,1,1]>(a, w1)
        b = Tanh(branch)
        {body}
        y = Conv<pads=[1,1,1,1]>(c, last)
    }}"""
    filters = {"w0": r(16, 8, 3, 3) / 8, "w1": r(16, 16, 3, 3) / 12, "last": r(8, channels, 3, 3) / 17}
    return model(text, opset=21, ir=10, **filters, **weights)


def numbers(*values):
    return np.array(values, np.int64)


GAINS = normal(1)(32, 1, 1)
# The arguments of between_layers, and the maps and reductions that are left beside those of the ends.
CASES = {
    "concatenation": ({"body": "c = Concat<axis=1>(a, b)"}, 0),
    "one_part_twice": ({"body": "c = Concat<axis=1>(b, a, b)", "channels": 48}, 0),
    "arithmetic_on_parts": ({"body": "j = Concat<axis=1>(a, b) s = Mul(j, g) c = Sigmoid(s)", "g": GAINS}, 0),
    "a_part_that_is_moved": (
        {
            "body": "f = Slice(a, last_row, far, two, back) c = Concat<axis=1>(f, b)",
            **{"last_row": numbers(-1), "far": numbers(-(2**62)), "two": numbers(2), "back": numbers(-1)},
        },
        1,
    ),
    "unaligned_parts": (
        {"body": "f = Slice(a, one, four, one) c = Concat<axis=1>(f, b)", "channels": 19}
        | {"one": numbers(1), "four": numbers(4)},
        1,
    ),
    "activation_before_a_layer": (
        {
            "body": "s = Sigmoid(b) t = Conv(s, w2) c = Mul(t, b)",
            "channels": 16,
            "w2": normal(2)(16, 16, 1, 1),
        },
        0,
    ),
    "group_norm": (
        {"body": "c = GroupNormalization<num_groups=2>(b, g, g)", "channels": 16, "g": normal(3)(16)},
        3,
    ),
}


def loops_of(source):
    kinds = compile_without_gpu(source, precision="fp16").report.kernel_kinds
    return kinds.get("map", 0) + kinds.get("reduction", 0)


@pytest.mark.parametrize("name", CASES)
def test_loops_join_the_kernels_that_they_wait_for(name):
    arguments, left = CASES[name]
    assert loops_of(between_layers(**arguments)) == loops_of(between_layers("c = Identity(b)", 16)) + left


@needs_gpu
@pytest.mark.parametrize(("precision", "limit"), [("exact", 1e-5), ("fp16", 4e-3)])
@pytest.mark.parametrize("name", CASES)
def test_joined_kernels_give_the_same_results(name, precision, limit):
    source = between_layers(**CASES[name][0])
    engine, expected = castiron.compile(source, device="cuda", precision=precision), oracle(source)
    for shape in ((1, 8, 3, 2), (3, 8, 37, 70)):
        x = normal(4)(*shape)
        assert relative_error(engine(x), expected({"x": x})["y"]) < limit
