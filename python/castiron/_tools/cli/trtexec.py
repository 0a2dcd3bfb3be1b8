"""Build, run and time a model, with the flags of TensorRT's trtexec."""

import argparse
import glob
import json
import math
import re
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import castiron
from castiron import Engine, InputError, Port, UnsupportedError
from castiron._runtime.options import AS_SAVED, nvidia_precision
from castiron._tools.cli import trtexec_flags, trtexec_reports
from castiron._tools.cli.trtexec_formats import check_formats, with_formats
from castiron._tools.cli.trtexec_reports import crossed, say
from castiron._tools.cli.trtexec_timing import time_calls
from castiron._tools.cli.writing import check_targets
from castiron._tools.random_inputs import random_input

Shapes = dict[str, list[int]]

add_arguments = trtexec_flags.add_arguments


def _precision(arguments: argparse.Namespace) -> str:
    if (arguments.fp16 or arguments.best or arguments.bf16) and not arguments.stronglyTyped:
        return "bf16" if arguments.bf16 and not (arguments.fp16 or arguments.best) else "fp16"
    return AS_SAVED if arguments.loadEngine and not arguments.noTF32 else nvidia_precision(arguments.noTF32)


def _kept_in_fp32(arguments: argparse.Namespace) -> list[str]:
    """Globs of the layers that are constrained to float32. Any other may use the engine's precision."""
    wishes = [*arguments.layerPrecisions.items(), *arguments.layerOutputTypes.items()]
    if arguments.precisionConstraints == "none":
        if wishes:
            say(
                arguments,
                "Layers' precisions and output types have no effect without --precisionConstraints",
                "W",
            )
        return []
    kept = [name for name, types in wishes if "fp32" in types.split("+")]
    for name, types in wishes if arguments.precisionConstraints == "obey" else ():
        lower = set(types.split("+")) - {"fp32", "int32", "int64", "bool"}
        is_kept = name != "*" and any(_matches(pattern, name) for pattern in kept)
        if lower and (is_kept or lower != {_precision(arguments)}):
            raise UnsupportedError(
                f"cannot obey {name}:{types}. A layer is kept in fp32 or has the engine's precision, "
                "and fp32 goes first where both match it. Use --precisionConstraints=prefer."
            )
    return ["*".join(map(glob.escape, name.split("*"))) for name in kept]


def _matches(pattern: str, name: str) -> bool:
    return re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), name) is not None


def _by_input(given: dict[str, Any], engine: Engine, flag: str) -> dict[str, Any]:
    """A name may have a * in it. One that is spelled out comes first."""
    names = [port.name for port in engine.inputs]
    matched: dict[str, Any] = {}
    for pattern, value in sorted(given.items(), key=lambda item: item[0] in names):
        if not (fitting := [name for name in names if _matches(pattern, name)]):
            raise InputError(f"--{flag} names {pattern!r}, but the model's inputs are {names}.")
        matched |= dict.fromkeys(fitting, value)
    return matched


def _shapes(arguments: argparse.Namespace, engine: Engine) -> Shapes:
    """The shapes to run. The engine serves all others too, so the least and the greatest are only checked."""
    if arguments.useProfile not in (0, *arguments.profiles) and not arguments.loadEngine:
        raise InputError(f"--useProfile is {arguments.useProfile}, but there is no such --profile.")
    given = arguments.profiles.get(arguments.useProfile, {}) | {"shapes": arguments.shapes}
    flags = ("minShapes", "optShapes", "maxShapes", "shapes")
    least, usual, greatest, asked = (_by_input(given.get(flag, {}), engine, flag) for flag in flags)
    for name in least.keys() | greatest.keys():
        chain = [shapes[name] for shapes in (least, usual, greatest) if name in shapes]
        if len({len(shape) for shape in chain}) > 1 or any(
            list(sizes) != sorted(sizes) for sizes in zip(*chain, strict=True)
        ):
            raise InputError(f"the min, opt and max shapes of {name!r} must not decrease, but are {chain}.")
    return greatest | least | usual | asked


def _read_raw(path: str, port: Port, shape: list[int]) -> NDArray[Any]:
    with open(path, "rb") as file:
        data = file.read()
    dtype = np.dtype(port.dtype)
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        hint = (
            "Write it with ndarray.tofile, not numpy.save." if data[:6] == b"\x93NUMPY" else "Check --shapes."
        )
        raise InputError(
            f"input {port.name!r} is {dtype}{shape}, which needs {needed} bytes, "
            f"but {path!r} has {len(data)}. {hint}"
        )
    return np.frombuffer(data, dtype).reshape(shape)


def _feed(arguments: argparse.Namespace, engine: Engine, shapes: Shapes) -> dict[str, Any]:
    files, generator = _by_input(arguments.loadInputs, engine, "loadInputs"), np.random.default_rng(0)
    feed = {}
    for port in engine.inputs:
        shape = shapes.get(port.name)
        if shape is None and port.shape is not None:
            shape = [1 if isinstance(size, str) else size for size in port.shape]
            if tuple(shape) != port.shape:
                say(arguments, f"No shape was given for input {port}, so it is {crossed(shape)}", "W")
        if shape is None:
            raise InputError(f"input {port.name!r} has no declared shape. Give it one with --shapes.")
        path = files.get(port.name)
        feed[port.name] = _read_raw(path, port, shape) if path else random_input(port, shape, generator)
    return feed


def _build(arguments: argparse.Namespace) -> Engine:
    device = f"cuda:{arguments.device}" if arguments.device.isdigit() else arguments.device
    options: dict[str, Any] = {
        "device": device,
        "precision": _precision(arguments),
        "keep_fp32": _kept_in_fp32(arguments),
        "quantize": "int8" if arguments.int8 else "fp8" if arguments.fp8 else None,
    }
    model = arguments.onnx or arguments.loadEngine
    if arguments.onnx and (arguments.inputIOFormats or arguments.outputIOFormats):
        model = with_formats(model, arguments)
    build = castiron.compile if arguments.onnx else castiron.load
    engine = build(model, **options)
    if arguments.int8 and arguments.loadInputs:
        engine = build(model, **options, calibration=[_feed(arguments, engine, _shapes(arguments, engine))])
    for line in str(engine.report).splitlines() if options["quantize"] else ():
        say(arguments, line)
    check_formats(engine, arguments)
    if arguments.refitFromOnnx:
        engine.refit(arguments.refitFromOnnx)
    return engine


def _report_engine(arguments: argparse.Namespace, engine: Engine) -> None:
    if arguments.dumpRefit:
        for port in engine.weights:
            say(arguments, f"Refittable weight {port}")
    if arguments.dumpOptimizationProfile:
        for port in engine.inputs:
            say(arguments, f"Input {port}, where an axis with a name may have any size")
    if arguments.timeRefit:
        weights, start = engine._executor.weights().read(), time.perf_counter()
        engine.refit(weights)
        say(arguments, f"Refit time = {(time.perf_counter() - start) * 1e3:g} ms")
    if arguments.timeDeserialize:
        content, start = engine.to_bytes(), time.perf_counter()
        castiron.load(content, device=engine.report.device)
        say(arguments, f"Deserialization time = {(time.perf_counter() - start) * 1e3:g} ms")


def _save_debug_tensors(arguments: argparse.Namespace, engine: Engine, feed: dict[str, Any]) -> None:
    """A second engine gives them, so that the timed one keeps its fusions."""
    files = arguments.saveDebugTensors
    probe = castiron.load(engine.to_bytes(), device=engine.report.device, outputs=list(files))
    for name, array in probe.run(feed).items():
        trtexec_reports.write_raw(files[name], array)


def _infer(arguments: argparse.Namespace, engine: Engine, feed: dict[str, Any]) -> dict[str, Any]:
    for name, array in feed.items():
        say(arguments, f"Input binding for {name!r} with dimensions {crossed(np.shape(array))} is created")
    results = engine.run(feed)
    figures = trtexec_reports.report_times(arguments, time_calls(arguments, engine, feed, results))
    trtexec_reports.report_outputs(arguments, results)
    trtexec_reports.report_profile(arguments, engine, feed)
    if arguments.dumpRawBindingsToFile:
        trtexec_reports.dump_bindings(arguments, feed, results)
    if arguments.saveDebugTensors:
        _save_debug_tensors(arguments, engine, feed)
    return figures


def execute(arguments: argparse.Namespace) -> None:
    for line in trtexec_flags.ignored(arguments):
        say(arguments, line, "W")
    exports = (
        arguments.exportOutput,
        arguments.exportProfile,
        arguments.exportTimes,
        arguments.exportLayerInfo,
    )
    check_targets(
        [arguments.saveEngine, *exports, *arguments.saveDebugTensors.values()],
        arguments.onnx or arguments.loadEngine,
        [*arguments.loadInputs.values(), arguments.refitFromOnnx or ""],
    )
    start = time.perf_counter()
    engine = _build(arguments)
    figures: dict[str, Any] = {"device": engine.report.device, "precision": engine.report.precision}
    say(
        arguments,
        "Engine built in {:.3g} sec, on {device}, at precision {precision}".format(
            time.perf_counter() - start, **figures
        ),
    )
    shapes = _shapes(arguments, engine)
    if arguments.saveEngine:
        engine.save(arguments.saveEngine)
        say(arguments, f"Saved the engine as {arguments.saveEngine!r}")
    _report_engine(arguments, engine)
    if not arguments.skipInference:
        figures |= _infer(arguments, engine, _feed(arguments, engine, shapes))
    trtexec_reports.report_layers(arguments, engine)
    print(json.dumps(figures) if arguments.json else "&&&& PASSED castiron trtexec")
