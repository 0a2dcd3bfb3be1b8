"""Castiron compiles a trained network into one engine that serves every input shape."""

import importlib as _importlib

from castiron import _refit  # noqa: F401
from castiron._compile import compile
from castiron._frontends.builder import Builder, Node, Value, converter
from castiron._generation.generator import Generator
from castiron._load import load
from castiron._runtime import log as _log
from castiron._runtime.cancel import Cancellation
from castiron._runtime.engine import Engine
from castiron._runtime.errors import (
    CancelledError,
    DeviceError,
    Error,
    InputError,
    InternalError,
    ModelError,
    UnsupportedError,
)
from castiron._runtime.plugins import Plugin, load_plugin
from castiron._runtime.ports import Port
from castiron._runtime.quantization import Quantization
from castiron._runtime.report import Report
from castiron._runtime.session import Session
from castiron._tools.batching import can_batch
from castiron._tools.verify import Comparison, Verification, verify

_log.honour_log_variable()

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """These need other packages, so they are imported when they are first asked for."""
    if name in ("onnx_backend", "onnxruntime_provider"):
        return _importlib.import_module(f"castiron.{name}")
    raise AttributeError(f"module 'castiron' has no attribute {name!r}")


__all__ = [
    "Builder",
    "Cancellation",
    "CancelledError",
    "Comparison",
    "DeviceError",
    "Engine",
    "Error",
    "Generator",
    "InputError",
    "InternalError",
    "ModelError",
    "Node",
    "Plugin",
    "Port",
    "Quantization",
    "Report",
    "Session",
    "UnsupportedError",
    "Value",
    "Verification",
    "can_batch",
    "compile",
    "converter",
    "load",
    "load_plugin",
    "verify",
]
