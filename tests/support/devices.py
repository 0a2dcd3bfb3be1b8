"""The devices that tests run on, and the oracle that they compare with."""

import os

import numpy as np
import onnxruntime
import pytest

import castiron
from castiron import _core
from castiron._compile import source_of
from castiron._runtime.core import Core
from castiron._runtime.options import find_cuda_libraries, make_options
from castiron._runtime.plain import Plain

find_cuda_libraries()
HAS_GPU = bool(_core.cuda_devices())
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
needs_wgmma = pytest.mark.skipif(
    not HAS_GPU or _core.cuda_devices()[0][1] != 90 or "CASTIRON_CUDA_ARCH" in os.environ,
    reason="needs a Hopper GPU",
)

CUDA = pytest.param("cuda", marks=needs_gpu)
TUNED_DEVICES = ["cpu", CUDA]
DEVICES = ["reference", *TUNED_DEVICES]


def compile_without_gpu(model, feeds=(), architecture=90, **options):
    """Generates and compiles the CUDA kernels of each variant that the feeds need. The engine cannot run."""
    settings = make_options(device="cuda", **options)
    settings.architecture = architecture
    engine = castiron.Engine(Plain(Core(_core.Engine(*source_of(model), settings))))
    for feed in feeds:
        try:
            engine.run(feed)  # one that only rearranges sequences needs no kernel
        except castiron.DeviceError as error:
            assert "with no GPU, so it cannot run" in str(error)
    return engine


def oracle(model):
    """A function from a feed to ONNX Runtime's outputs, with its graph optimisations off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 2
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def assert_same(results, expected):
    """The same names, shapes and dtypes; integers exact, floats close, infinities and NaNs in place."""
    assert list(results) == list(expected)
    for name, wanted in expected.items():
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(results[name], wanted, err_msg=name, strict=True)
        else:
            rtol, atol = (2e-3, 2e-3) if wanted.dtype == np.float16 else (1e-4, 1e-5)
            np.testing.assert_allclose(results[name], wanted, rtol, atol, err_msg=name, strict=True)


def assert_one_engine_matches(model, feeds, device):
    engine, expected = castiron.compile(model, device=device), oracle(model)
    for feed in feeds:
        assert_same(engine.run(feed), expected(feed))


def relative_error(result, expected):
    assert result.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(result.astype(np.float64) - expected) / max(np.linalg.norm(expected), 1e-30)
