"""ONNX Runtime's Python interface, on Castiron: `import castiron.compat.onnxruntime as ort`.

For a library that imports it itself, first set `sys.modules["onnxruntime"]` to this module.
"""

from typing import Any as _Any

from castiron.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_all_providers,
    get_available_providers,
    get_device,
)
from castiron.compat.onnxruntime._session import InferenceSession, ModelMetadata, NodeArg
from castiron.compat.onnxruntime._values import IOBinding, OrtValue

# Of the interface, since clients compare it to decide which calls to make.
__version__ = "1.20.0"


def set_default_logger_severity(severity: int) -> None:
    """Castiron logs to Python's `castiron` logger instead."""


def disable_telemetry_events() -> None:
    """Castiron has none."""


def preload_dlls(*arguments: _Any, **options: _Any) -> None:
    """Castiron finds NVIDIA's libraries when it needs them."""


__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
]
