"""The installed C library, from programs that know nothing of this tree. tests/cpp tests its functions."""

import numpy as np
import pytest

import castiron
from c_programs import ROOT, build_project, install_library, output_of, run_from_c
from devices import assert_same, oracle
from graphs import CASES


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install_library(tmp_path_factory.mktemp("library"))


def test_the_library_needs_no_python_and_exports_only_its_interface(prefix):
    (library,) = prefix.glob("lib*/libcastiron.so")
    assert "python" not in output_of("ldd", library).lower()
    exported = {line.split()[-1] for line in output_of("nm", "-D", "--defined-only", library).splitlines()}
    header = (prefix / "include/castiron/castiron.h").read_text()
    assert len(exported) == header.count("\nCASTIRON_API ") and all(
        f" {name}(" in header for name in exported
    )


def test_the_c_example_runs_an_engine_file(prefix, tmp_path):
    program = build_project(ROOT / "examples/c", prefix, tmp_path) / "run_model"
    source, feeds = CASES["encoder_layer"]()
    castiron.compile(source, device="cpu").save(tmp_path / "m.iron")
    for feed in feeds:
        expected = oracle(source)(feed)
        (found,) = run_from_c(program, "m.iron", "cpu", feed, tmp_path)
        assert_same({"y": np.frombuffer(found, np.float32).reshape(expected["y"].shape)}, expected)


def test_the_cpp_example_builds_saves_and_runs_a_model(prefix, tmp_path):
    printed = output_of(
        build_project(ROOT / "examples/cpp", prefix, tmp_path) / "build_model", folder=tmp_path
    )
    points = np.float32([[2, 0], [0, 1], [-1, -1]])
    weights = np.exp(2 * (points @ [[1, 0, -1], [0, 1, -1]] + [0, 0, 0.5]))
    assert printed.splitlines() == [f"class {row.argmax()}, {row.max() / row.sum():.3g}" for row in weights]
    assert castiron.load(tmp_path / "classifier.iron")(points)[0].tolist() == [0, 1, 2]
