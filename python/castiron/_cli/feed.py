"""The arguments that give a model its inputs."""

import argparse
import os
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from castiron import Engine, InputError, Port


def add_feed_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument(
        "--input", action="append", default=[], metavar="NAME=FILE.npy|FILE.npz", help="one input, or several"
    )
    group.add_argument("--random", action="store_true", help="make up the other inputs; free axes get size 1")


def _load(path: str) -> NDArray[Any] | dict[str, NDArray[Any]]:
    try:
        loaded = np.load(path, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{path!r} is not a .npy or .npz file of numbers. Write it with numpy.save."
        ) from None


def _random(port: Port, sizes: dict[str, int], generator: np.random.Generator) -> NDArray[Any]:
    if port.shape is None:
        raise InputError(f"input {port.name!r} has no declared shape. Give it one with --shape.")
    shape = [sizes.get(size, 1) if isinstance(size, str) else size for size in port.shape]
    # Zeros and ones are valid as ids, masks and flags alike.
    is_whole = np.dtype(port.dtype).kind in "biu"
    return np.asarray(
        generator.integers(0, 2, shape) if is_whole else generator.standard_normal(shape)
    ).astype(port.dtype)


def read_feed(arguments: argparse.Namespace, engine: Engine, fill_randomly: bool) -> dict[str, NDArray[Any]]:
    feed: dict[str, NDArray[Any]] = {}
    for item in arguments.input:
        name, _, path = ("", "", item) if os.path.exists(item) or "=" not in item else item.partition("=")
        loaded = _load(path)
        if isinstance(loaded, dict):
            if name and name not in loaded:
                raise InputError(f"{path!r} holds {list(loaded)}, but no {name!r}.")
            feed |= {name: loaded[name]} if name else loaded
        elif name or len(engine.inputs) == 1:
            feed[name or engine.inputs[0].name] = loaded
        else:
            raise InputError(f"the model has several inputs, so say which this is: --input NAME={path}")
    if fill_randomly:
        sizes = {
            axis: size
            for port in engine.inputs
            if port.name in feed
            for axis, size in zip(port.shape or (), feed[port.name].shape, strict=False)
            if isinstance(axis, str)
        }
        generator = np.random.default_rng(0)
        feed |= {
            port.name: _random(port, sizes, generator) for port in engine.inputs if port.name not in feed
        }
    return feed
