"""Castiron compiles a trained network into one engine that serves every input shape."""

import importlib as _importlib

from castiron import _logging
from castiron._builder import Builder, Node, Value, converter
from castiron._cancel import Cancellation
from castiron._compile import compile
from castiron._engine import Engine, Port, Report
from castiron._errors import (
    CancelledError,
    DeviceError,
    Error,
    InputError,
    InternalError,
    ModelError,
    UnsupportedError,
)
from castiron._load import load
from castiron._verify import Comparison, Verification, verify

_logging.honour_log_variable()

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """`onnx_backend` needs the onnx package, so it is imported when it is first asked for."""
    if name == "onnx_backend":
        return _importlib.import_module("castiron.onnx_backend")
    raise AttributeError(f"module 'castiron' has no attribute {name!r}")


__all__ = [
    "Builder",
    "Cancellation",
    "CancelledError",
    "Comparison",
    "DeviceError",
    "Engine",
    "Error",
    "InputError",
    "InternalError",
    "ModelError",
    "Node",
    "Port",
    "Report",
    "UnsupportedError",
    "Value",
    "Verification",
    "compile",
    "converter",
    "load",
    "verify",
]
