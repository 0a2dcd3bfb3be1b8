"""ONNX's own node tests: each gives the right answer or an UnsupportedError, never anything else."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import castiron
from devices import DEVICES, compile_without_gpu

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    np.random.seed(0)
    NODE_TESTS = {test.name: test for test in sorted(collect_testcases(None), key=lambda test: test.name)}
GROUPS = 16
LEAST_PASSING = 50  # in each group


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def feed_of(test, engine):
    given = dict(zip((port.name for port in test.model.graph.input), test.data_sets[0][0], strict=False))
    return {port.name: as_array(given[port.name]) for port in engine.inputs}


def check(test, device):
    engine = castiron.compile(test.model, device=device)
    for result, expected in zip(
        engine.run(feed_of(test, engine)).values(), map(as_array, test.data_sets[0][1]), strict=True
    ):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(result, expected)
        else:
            # ONNX's tolerance, but not under two steps of a half or the cancellation error of a float32 sum.
            rtol = max(test.rtol, {"float16": 2**-9, "bfloat16": 2**-6}.get(expected.dtype.name, 0))
            np.testing.assert_allclose(
                result.astype(np.float64), expected.astype(np.float64), rtol, max(test.atol, 1e-6)
            )


def count_passing(group, attempt):
    passing, failures = 0, []
    for name in list(NODE_TESTS)[group::GROUPS]:
        try:
            attempt(NODE_TESTS[name])
            passing += 1
        except castiron.UnsupportedError:
            pass
        except (castiron.Error, AssertionError) as error:
            failures.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    return passing


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("group", range(GROUPS))
def test_right_or_refused(group, device):
    assert count_passing(group, lambda test: check(test, device)) >= LEAST_PASSING


@pytest.mark.parametrize("group", range(GROUPS))
def test_cuda_kernels_compile(group):
    def attempt(test):
        compile_without_gpu(test.model, [feed_of(test, castiron.compile(test.model, device="reference"))])

    assert count_passing(group, attempt) >= LEAST_PASSING
