"""compile's options, checked and turned into the core's."""

import functools
import glob
import importlib.util
import logging
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from castiron import _core
from castiron._errors import DeviceError, InputError


class _Unstated(str):
    """A default that can be told from the same word given by a caller."""


# The precision of an engine file is the one that it was saved with, unless the caller states one.
AS_SAVED: str = _Unstated("exact")


@functools.cache
def find_cuda_libraries() -> None:
    """Tells the core where NVIDIA's wheels and toolkit keep their libraries."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels.submodule_search_locations or []) if wheels else []
    folders = [
        folder for root in roots for folder in sorted(glob.glob(os.path.join(glob.escape(root), "*", "lib")))
    ]
    _core.set_cuda_library_folders(
        [*folders, os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")]
    )


@functools.cache
def best_device() -> str:
    find_cuda_libraries()
    for ordinal, (name, architecture, _) in enumerate(_core.cuda_devices()):
        if architecture < 80:
            continue
        missing = [detail for _, version, detail in _core.cuda_libraries() if not version]
        if not missing:
            return f"cuda:{ordinal}"
        logging.getLogger("castiron").warning("running on the CPU, not on the %s: %s", name, missing[0])
        break
    return "cpu"


def _set_device(options: _core.Options, device: Any) -> None:
    name = best_device() if device == "auto" else str(device)
    if match := re.fullmatch(r"cuda(?::(\d{1,4}))?", name):
        find_cuda_libraries()
        options.device, options.ordinal = _core.Device.cuda, int(match[1] or 0)
    elif name in ("cpu", "reference"):
        options.device = _core.Device[name]
    else:
        raise DeviceError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'reference', not {device!r}.")


def parse_axis(name: str, axis: Any) -> tuple[int | None, str]:
    if axis is None or isinstance(axis, str):
        return None, axis or ""
    if not hasattr(axis, "__index__") or not -1 <= operator.index(axis) < 2**63:
        raise InputError(
            f"shapes gives input {name!r} the axis {axis!r}; each must be a size, a name or None."
        )
    return (None if axis == -1 else operator.index(axis)), ""


def names_in(option: str, names: Iterable[str] | None) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names or ())
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"{option} must be a list of names, not {names!r}.")
    return listed


def default_cache_dir() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("CASTIRON_CACHE_DIR", os.path.join(home, "castiron"))


def make_options(
    *,
    device: Any = "auto",
    precision: str = AS_SAVED,
    keep_fp32: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    outputs: Iterable[str] | None = None,
    threads: int | None = None,
    tune: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
) -> _core.Options:
    options = _core.Options()
    _set_device(options, device)
    if precision not in _core.Precision.__members__:
        raise InputError(f"precision must be one of {list(_core.Precision.__members__)}, not {precision!r}.")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise InputError(f"threads must be a whole number from 1 to 1024, not {threads!r}.")
    if not isinstance(precision, _Unstated):
        options.precision = _core.Precision[precision]
    options.keep_fp32 = names_in("keep_fp32", keep_fp32)
    options.outputs = names_in("outputs", outputs)
    options.threads = threads or 0
    options.tune = bool(tune)
    options.cache_dir = default_cache_dir() if cache_dir is None else os.fspath(cache_dir)
    for name, axes in (shapes or {}).items():
        if isinstance(axes, str) or not isinstance(axes, Iterable):
            raise InputError(f"shapes must give input {name!r} a list of axes, not {axes!r}.")
        options.set_shape(name, [parse_axis(name, axis) for axis in axes])
    return options
