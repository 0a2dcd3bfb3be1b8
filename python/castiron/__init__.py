"""Castiron compiles a trained network into one engine that serves every input shape."""

from castiron import _logging
from castiron._compile import compile
from castiron._engine import Engine, Port, Report
from castiron._errors import DeviceError, Error, InputError, InternalError, ModelError, UnsupportedError
from castiron._load import load

_logging.honour_log_variable()

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "Engine",
    "Error",
    "InputError",
    "InternalError",
    "ModelError",
    "Port",
    "Report",
    "UnsupportedError",
    "compile",
    "load",
]
