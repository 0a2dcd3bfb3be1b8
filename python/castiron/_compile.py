import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from castiron import _core
from castiron._builder import Builder
from castiron._engine import Engine
from castiron._errors import InputError, UnsupportedError
from castiron._options import AS_SAVED, make_options


def source_of(model: Any) -> tuple[bytes | _core.Source, bool]:
    """The model's bytes or its path, and whether it is the path."""
    if isinstance(model, str | os.PathLike):
        return os.fsencode(model), True
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model), False
    if isinstance(model, Builder):
        return model._source(), False
    if type(model).__name__ == "ModelProto":
        return model.SerializeToString(), False
    raise UnsupportedError(
        f"expected an ONNX model as a path, bytes or a ModelProto, but got a {type(model).__name__}. "
        "Export it to ONNX first."
    )


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    device: Any = "auto",
    precision: str = AS_SAVED,
    keep_fp32: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    dynamic_shapes: Any = None,
    signature: str | None = None,
    outputs: Iterable[str] | None = None,
    fallback: bool = True,
    threads: int | None = None,
    tune: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Engine:
    """Compiles an ONNX model into an engine that serves every input shape.

    Args:
        model: A path, the model's bytes, or a `ModelProto`.
        example_inputs: For a PyTorch module. An ONNX model takes none.
        device: "cuda", "cuda:1", "cpu" or "reference". "auto" is any usable GPU, else the CPU.
        precision: "exact" keeps every dtype. "tf32", "fp16" and "bf16" speed up float32 arithmetic on a GPU.
        keep_fp32: Globs of the names of nodes that "fp16" and "bf16" leave alone.
        shapes: Pins or names axes, as in `{"ids": ["batch", 128]}`.
        dynamic_shapes: For a PyTorch module. An ONNX model takes none.
        signature: For a TensorFlow SavedModel. An ONNX model takes none.
        outputs: The names of the values to return, which may be intermediate ones.
        fallback: Whether unsupported ops may run in the source framework. An ONNX model has none.
        threads: For the CPU. By default, every core that the process may use.
        tune: Whether to time each product's candidate GPU kernels at a shape's first call.
        cache_dir: Where compiled kernels are kept. By default `CASTIRON_CACHE_DIR`, or `~/.cache/castiron`.
    """
    source, is_path = source_of(model)
    foreign = {"example_inputs": example_inputs, "dynamic_shapes": dynamic_shapes, "signature": signature}
    for name, value in foreign.items():
        if value is not None:
            raise InputError(f"{name} does not apply to an ONNX model. To pin or name its axes, use shapes.")
    options = make_options(
        device=device,
        precision=precision,
        keep_fp32=keep_fp32,
        shapes=shapes,
        outputs=outputs,
        threads=threads,
        tune=tune,
        cache_dir=cache_dir,
    )
    return Engine(_core.Engine(source, is_path, options))
