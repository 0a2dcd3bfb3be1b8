"""ONNX's own node tests: each gives the right answer or an UnsupportedError, never anything else."""

import random
import re

import pytest

from conformance import REFUSED, WRONG, node_tests, outcome, plain, with_castiron
from devices import DEVICES, compile_without_gpu, needs_gpu

GROUPS = 16
# The only tests that may be refused: strings, images, classical machine learning, training, and opset 1.
OUT_OF_SCOPE = re.compile(
    r"string|strnormalizer|regex|tfidf|image_decoder|ai_onnx_ml|adagrad|adam|momentum|training_dropout|test_not_.d"
)
STAGED = re.compile(r"test_(loop|if|scan|lstm|gru|nonzero|unique|compress|nonmax|range|linear_att)|sequence_")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("group", range(GROUPS))
def test_right_or_refused(group, device):
    outcomes = {test.name: outcome(test, with_castiron(device)) for test in node_tests()[group::GROUPS]}
    assert not {
        name: reason
        for name, (kind, reason) in outcomes.items()
        if kind == WRONG or (kind == REFUSED and not OUT_OF_SCOPE.search(name))
    }


@needs_gpu
def test_many_engines_that_run_in_stages_come_and_go():
    """Each takes memory from the driver's pool. A fault in that shows only some hundreds of engines later."""
    staged = [test for test in node_tests() if STAGED.search(test.name)] * 12
    random.Random(0).shuffle(staged)
    assert len(staged) > 1000
    assert not {test.name for test in staged if outcome(test, with_castiron("cuda"))[0] == WRONG}


@pytest.mark.parametrize("group", range(GROUPS))
def test_cuda_kernels_compile(group):
    for test in node_tests()[group::GROUPS]:
        if not OUT_OF_SCOPE.search(test.name):
            names = [port.name for port in test.model.graph.input]
            feed = dict(zip(names, plain(list(test.data_sets[0][0])), strict=False))
            assert compile_without_gpu(test.model, [feed]).report.compilations > 0
