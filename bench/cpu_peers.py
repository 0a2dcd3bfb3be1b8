"""Each runtime as a function from a feed to its first output, in float32 and at its full optimisation."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Feed = dict[str, Any]
Run = Callable[[Feed], Any]


def load_castiron(path: Path, threads: int, _example: Feed) -> Run:
    import castiron

    engine = castiron.compile(path, device="cpu", threads=threads)
    first = engine.outputs[0].name
    return lambda feed: engine.run(feed)[first]


def load_onnxruntime(path: Path, threads: int, _example: Feed) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def load_openvino(path: Path, threads: int, example: Feed) -> Run:
    """With the example's shapes fixed, which is its fastest way."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it reports the use
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in example.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def load_tract(path: Path, _threads: int, example: Feed) -> Run:
    """With the example's shapes fixed. Its Python package has no setting for threads, and uses one."""
    import onnx
    import tract

    # The sizes that the exporter recorded inside the graph would contradict the fixed ones.
    proto = onnx.load(path, load_external_data=False)
    del proto.graph.value_info[:]
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    names = [port.name for port in proto.graph.input]
    for port in proto.graph.input:
        for axis, size in zip(port.type.tensor_type.shape.dim, example[port.name].shape, strict=True):
            axis.dim_value = size
    fixed = path.with_suffix(".fixed")
    try:
        fixed.write_bytes(proto.SerializeToString())
        runnable = tract.onnx().load(fixed).into_model().into_runnable()
    finally:
        fixed.unlink()
    return lambda feed: runnable.run([feed[name] for name in names])[0].to_numpy()


LOADERS: dict[str, Callable[[Path, int, Feed], Run]] = {
    "castiron": load_castiron,
    "onnxruntime": load_onnxruntime,
    "openvino": load_openvino,
    "tract": load_tract,
}
