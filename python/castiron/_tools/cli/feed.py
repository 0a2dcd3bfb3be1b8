"""The arguments that give a model its inputs."""

import argparse
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from castiron import Engine, InputError, Port
from castiron._tools.cli.array_files import member_name, read_arrays
from castiron._tools.random_inputs import random_input


def add_feed_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument(
        "--input", action="append", default=[], metavar="NAME=FILE.npy|FILE.npz", help="one input, or several"
    )
    group.add_argument("--random", action="store_true", help="make up the other inputs; free axes get size 1")


def _named_files(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """The name, which may be empty, and the path of each --input."""
    return [
        ("", item) if os.path.exists(item) or "=" not in item else item.partition("=")[::2]
        for item in arguments.input
    ]


def input_files(arguments: argparse.Namespace) -> list[str]:
    return [path for _, path in _named_files(arguments)]


def _shape_of(port: Port, sizes: dict[str, int], free_size: int) -> list[int]:
    if port.shape is None and not port.is_optional:
        raise InputError(f"input {port.name!r} has no declared shape. Give it one with --shape.")
    return [sizes.get(size, free_size) if isinstance(size, str) else size for size in port.shape or ()]


def read_feed(
    arguments: argparse.Namespace, engine: Engine, fill_randomly: bool, free_size: int = 1
) -> dict[str, NDArray[Any]]:
    feed: dict[str, NDArray[Any]] = {}
    by_member = {member_name(port.name): port.name for port in engine.inputs}
    for name, path in _named_files(arguments):
        loaded = read_arrays(path)
        if isinstance(loaded, dict):
            loaded = {by_member.get(key, key): array for key, array in loaded.items()}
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
            port.name: random_input(port, _shape_of(port, sizes, free_size), generator)
            for port in engine.inputs
            if port.name not in feed
        }
    return feed
