"""Times models that ONNX Runtime has quantized, in both runtimes, on the CPU with the same threads.

Beside each is the float model under Castiron's own `quantize`, at the same bits and block size. Errors are
relative to the float model's output. MiniLM is pretrained; the others have the zoo's random weights.
Memory is what a new process has added after loading a model and calling it.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import castiron
from castiron import _core
from cpu_peers import Feed, Run, load_castiron, load_onnxruntime
from heavy_ops import milliseconds
from measuring import checked_error, medians_in_turns, megabytes, print_markdown

MINILM = "Xenova/all-MiniLM-L6-v2"


def minilm(folder: Path) -> tuple[Path, list[Feed]]:
    """Its text is the docs' own."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_truncation()
    words = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text().split()
    rows = np.reshape(
        tokenizer.encode(" ".join(filter(str.isalpha, words))).ids[1 : 9 * 126 + 1], (9, 1, 126)
    )
    feeds = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in np.pad(rows, [(0, 0), (0, 0), (1, 1)], constant_values=(101, 102))
    ]
    onnx.save(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")), folder / "minilm.onnx")
    return folder / "minilm.onnx", feeds


def from_zoo(name: str, folder: Path) -> tuple[Path, list[Feed]]:
    from models import zoo

    path = zoo.export(name, zoo.build(name), folder / f"{name}.onnx", "torchscript")
    batches = [[x.numpy() for x in zoo.inputs(name, 1)] for _ in range(9)]
    return path, [dict(zip(zoo.input_names(name), batch, strict=True)) for batch in batches]


def dynamic(source: Path, target: Path, _feeds: list[Feed]) -> dict[str, Any]:
    """Each of these writes ONNX Runtime's model, and gives Castiron's like options."""
    quantization.quantize_dynamic(source, target, ["MatMul"], per_channel=True)
    return {"quantize": "int8"}


def static(source: Path, target: Path, feeds: list[Feed]) -> dict[str, Any]:
    class Reader:
        get_next = partial(next, iter(feeds), None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(source, target, Reader(), per_channel=True, activation_type=unsigned)
    return {"quantize": "int8", "calibration": feeds}


def four_bits(source: Path, target: Path, _feeds: list[Feed]) -> dict[str, Any]:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=False, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, target)
    return {"quantize": "int4_weights"}


MODELS: dict[str, tuple[Callable[[Path], tuple[Path, list[Feed]]], list[Callable[..., dict[str, Any]]]]] = {
    "minilm": (minilm, [dynamic, four_bits]),
    "bert_base": (partial(from_zoo, "bert_base"), [dynamic]),
    "resnet50": (partial(from_zoo, "resnet50"), [static]),
}


def own(source: Path, threads: int, options: dict[str, Any]) -> Run:
    engine = castiron.compile(source, device="cpu", threads=threads, **options)
    return lambda feed: engine.run(feed)[engine.outputs[0].name]


@dataclass
class Case:
    name: str
    scheme: str
    source: Path
    target: Path
    feed: Feed
    options: dict[str, Any]


def prepare(name: str, folder: Path, is_offline: bool) -> list[Case]:
    logging.disable(logging.WARNING)  # the peer's quantizer reports every node
    make, schemes = MODELS[name]
    source, (feed, *calibration) = from_zoo(name, folder) if is_offline else make(folder)
    cases = []
    for scheme in schemes:
        target = folder / f"{name}.{scheme.__name__}.onnx"
        options = scheme(source, target, calibration)
        cases.append(Case(name, scheme.__name__.replace("_", " "), source, target, feed, options))
    return cases


def memory_added(load: Callable[[Path, int, Feed], Run], path: Path, threads: int, feed: Feed) -> float:
    before = megabytes("VmRSS")
    run = load(path, threads, feed)
    for _ in range(2):
        run(feed)
    return megabytes("VmRSS") - before


def measure(case: Case, threads: int, rounds: int) -> dict[str, str]:
    feed, loaders = case.feed, (load_onnxruntime, load_castiron)
    with multiprocessing.get_context("spawn").Pool(len(loaders), maxtasksperchild=1) as pool:
        memory = pool.starmap(memory_added, [(load, case.target, threads, feed) for load in loaders], 1)
    in_float = load_castiron(case.source, threads, feed)
    expected = load_onnxruntime(case.source, threads, feed)(feed)
    checked_error(in_float(feed), expected, 1e-4, case.name)
    runs = [*(load(case.target, threads, feed) for load in loaders), own(case.source, threads, case.options)]
    # Without VNNI the peer's sums saturate, so its error is only reported.
    errors = [
        checked_error(run(feed), expected, 0.5 if i else np.inf, case.name) for i, run in enumerate(runs)
    ]
    floats = {"In float32, ms": in_float}
    if "AMX" in _core.cpu()[0]:
        in_bf16 = floats["In bf16, ms"] = own(case.source, threads, {"precision": "bf16"})
        errors.append(checked_error(in_bf16(feed), expected, 3e-2, case.name))
    timers = [partial(milliseconds, partial(run, feed), threads) for run in (*runs, *floats.values())]
    peer, ours, by_option, *float_times = medians_in_turns(timers, rounds)
    return {
        "Model": f"{case.name}, {case.scheme}",
        "ONNX Runtime, ms": f"{peer:.2f}",
        "Castiron, ms": f"{ours:.2f}",
        "Ratio": f"{peer / ours:.2f}",
        "Their memory, MB": ", ".join(f"{size:.0f}" for size in memory),
        "With `quantize`, ms": f"{by_option:.2f}",
        **{column: f"{time:.2f}" for column, time in zip(floats, float_times, strict=True)},
        "Their errors, in that order": ", ".join(f"{error:.4f}" for error in errors),
    }


def again_with_avx2_only(folder: Path) -> int:
    source = Path(__file__).with_name("avx2_only.cpp")
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", folder / "avx2_only.so"], check=True)
    command = [sys.executable, *(word for word in sys.argv if word != "--avx2")]
    return subprocess.call(command, env=os.environ | {"LD_PRELOAD": str(folder / "avx2_only.so")})


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=[cores], help="a table for each")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--offline", action="store_true", help="MiniLM has random weights too")
    parser.add_argument("--avx2", action="store_true", help="hide newer instructions from both runtimes")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.avx2:
            sys.exit(again_with_avx2_only(Path(folder)))
        workers = min(len(arguments.models), max(cores // 2, 1))
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            made = pool.map(
                partial(prepare, folder=Path(folder), is_offline=arguments.offline), arguments.models
            )
            cases = [case for some in made for case in some]
        for threads in arguments.threads:
            rows = [measure(case, threads, arguments.rounds) for case in cases]
            print(f"Instructions: {_core.cpu()[0]}. Threads: {threads}.\n")
            print_markdown(rows)
            in_int8 = [
                row for row, case in zip(rows, cases, strict=True) if case.options["quantize"] == "int8"
            ]
            mean = statistics.geometric_mean(float(row["Ratio"]) for row in in_int8)
            print(f"Geometric mean of the int8 models: {mean:.2f}\n", flush=True)


if __name__ == "__main__":
    main()
