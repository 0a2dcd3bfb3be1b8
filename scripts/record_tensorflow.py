"""Freezes the TensorFlow test cases and some Keras models into a folder, with TensorFlow's answers.

`CASTIRON_RECORDED=FOLDER pytest tests/tensorflow/test_recorded.py` replays it, and needs no TensorFlow.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))
# The tests' setting: oneDNN's kernels, which TensorFlow picks on some CPUs, refuse some of the cases.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

from models import keras_zoo  # noqa: E402
from tests.tensorflow.functions import building, recording  # noqa: E402
from tests.tensorflow.functions.cases import CASES  # noqa: E402


def record(folder: Path, name: str, function, calls, oracle) -> None:
    graph, names = building.freeze(function)
    (folder / f"{name}.pb").write_bytes(graph)
    recording.write_calls(
        folder / f"{name}.npz", names, [(call, building.answers(oracle, call)) for call in calls]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=list(CASES), metavar="CASE")
    models = ["mobilenet_v3_small", "efficientnet_b0", "lstm", "encoder"]
    parser.add_argument("--models", nargs="*", default=models, choices=list(keras_zoo.MODELS))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        record(arguments.folder, name, *CASES[name]())
    for name in arguments.models:
        function = keras_zoo.trace(keras_zoo.build(name))
        record(arguments.folder, name, function, [(x,) for x in keras_zoo.inputs(name)], function)


if __name__ == "__main__":
    main()
