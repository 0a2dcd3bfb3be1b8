"""CASTIRON_LOG=passes shows the IR after each pass."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx

from tests.support.graphs.building import model

PASSES = Path(__file__).parents[2] / "src/passes/passes.hpp"


def dumps(level, folder):
    """The name of each pass that was logged, with its IR."""
    silu = model("g (float[N] x) => (float[N] y) { gate = Sigmoid(x)\n y = Mul(x, gate) }")
    onnx.save(silu, folder / "model.onnx")
    command = [sys.executable, "-c", "import castiron; castiron.compile('model.onnx', device='cpu')"]
    environment = os.environ | {"CASTIRON_LOG": level}
    log = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=True
    ).stderr
    assert "= silu(%0)" in log
    return dict(re.findall(r"after (\w+):\n(.*?)^output", log, re.DOTALL | re.MULTILINE))


def test_the_ir_is_logged_after_each_pass(tmp_path):
    after = dumps("passes", tmp_path)
    declared = set(re.findall(r"^GraphPtr (\w+)\(", PASSES.read_text(), re.MULTILINE))
    assert declared - set(after) == {"reduce_precision", "share_segment_sorts"}  # for halves, and for a GPU
    assert "= sigmoid(" in after["lower_narrow_types"] and "silu" not in after["lower_narrow_types"]
    assert "= silu(" in after["recognise_activations"] and "= sigmoid(" not in after["recognise_activations"]


def test_the_level_below_logs_only_the_last_graph(tmp_path):
    assert dumps("graph", tmp_path) == {}
