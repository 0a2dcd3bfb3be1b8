"""ONNX's own node tests: each gives the right answer or an UnsupportedError, never anything else."""

import pytest

import castiron
from conformance import PASSED, WRONG, node_tests, outcome, plain, with_castiron
from devices import DEVICES, compile_without_gpu

GROUPS = 16
LEAST_PASSING = 110  # in each group, of 117 or 118


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("group", range(GROUPS))
def test_right_or_refused(group, device):
    outcomes = {test.name: outcome(test, with_castiron(device)) for test in node_tests()[group::GROUPS]}
    assert not {name: reason for name, (kind, reason) in outcomes.items() if kind == WRONG}
    assert sum(kind == PASSED for kind, _ in outcomes.values()) >= LEAST_PASSING


@pytest.mark.parametrize("group", range(GROUPS))
def test_cuda_kernels_compile(group):
    compiled = 0
    for test in node_tests()[group::GROUPS]:
        names = [port.name for port in test.model.graph.input]
        try:
            compile_without_gpu(
                test.model, [dict(zip(names, plain(list(test.data_sets[0][0])), strict=False))]
            )
        except castiron.UnsupportedError:
            continue
        compiled += 1
    assert compiled >= LEAST_PASSING
