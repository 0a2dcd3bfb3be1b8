"""Finds out, from its graph and by trying it, whether a server may run several requests to a model as one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from castiron._runtime.engine import Engine
from castiron._runtime.errors import InputError, ModelError
from castiron._runtime.ports import Port
from castiron._tools.random_inputs import random_input

Arrays = Mapping[str, NDArray[Any]]

# For the free axes that no example gives. Convolutions may need the larger ones.
_TRIAL_SIZES = (12, 64, 256)


def _axes(port: Port) -> tuple[int | str, ...]:
    return port.shape or ()


def _is_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def _is_close(found: NDArray[Any], expected: NDArray[Any], is_reduced: bool) -> bool:
    if found.shape != expected.shape or expected.dtype.kind in "biu":
        return np.array_equal(found, expected)
    limit = 2e-2 if is_reduced or expected.itemsize < 4 else 1e-4
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    is_finite = np.isfinite(expected)
    if not is_finite.any():
        return expected.size == 0
    error = np.linalg.norm(found[is_finite] - expected[is_finite])
    return bool(error <= limit * np.linalg.norm(expected[is_finite]))


class BatchingTrial:
    """Runs made-up requests apart and together. Free axes take their sizes from `example`."""

    def __init__(self, engine: Engine, example: Arrays) -> None:
        self._engine, self._generator = engine, np.random.default_rng(0)
        self._inputs = [port for port in engine.inputs if not port.is_optional]
        self._is_reduced = engine.report.precision != "exact" and engine.report.device.startswith("cuda")
        self._sizes = {
            axis: size
            for port in self._inputs
            if port.name in example
            for axis, size in zip(_axes(port), example[port.name].shape, strict=False)
            if isinstance(axis, str)
        }
        self._other_size = _TRIAL_SIZES[0]

    def obstacle_to_rows(self) -> str | None:
        """Why requests cannot be joined along their first axis, if they cannot."""
        for port in self._engine.inputs:
            if port.is_sequence or not port.shape or not isinstance(port.shape[0], str):
                return f"input {port.name!r} has no free first axis"
        if all(len(_axes(port)) == 1 for port in self._inputs):
            return "no input has an axis beside its first"
        for self._other_size in _TRIAL_SIZES:
            if self._run(self._request(2)) is not None:
                break
        else:
            return "it refuses made-up inputs; --input gives their sizes"
        if any(self._has_rows_of_its_own(port) for port in self._inputs[1:]):
            return "its inputs may differ in their first axis"
        # One row alone may take another graph than the one that is analysed.
        if not self._agrees([self._request(1), self._request(2)]):
            return "its rows affect each other"
        cores = self._engine._executor.cores()
        return cores[0].compiled.doubt_about_rows() if len(cores) == 1 else "its graph depends on the call"

    def masked_axis(self) -> str | None:
        """The last axis of a mask, if zeros along it change no result of the trial."""
        last = [_axes(port)[-1] for port in self._inputs if _is_mask(port) and _axes(port)[1:]]
        return next((axis for axis in last if isinstance(axis, str) and self.allows_padding(axis)), None)

    def allows_padding(self, axis: str) -> bool:
        if not any(axis in _axes(port)[1:] for port in self._inputs):
            return False
        longer = max(self._sizes.get(axis, self._other_size), 4)
        return self._agrees([self._request(2, {axis: longer // 2}), self._request(1, {axis: longer})], axis)

    def _request(self, rows: int, sizes: Mapping[str, int] | None = None) -> dict[str, NDArray[Any]]:
        known = {**self._sizes, **(sizes or {})}
        feed = {}
        for port in self._inputs:
            rest = [
                known.get(axis, self._other_size) if isinstance(axis, str) else axis
                for axis in _axes(port)[1:]
            ]
            feed[port.name] = random_input(port, [rows, *rest], self._generator)
            if _is_mask(port):
                feed[port.name][..., :1] = 1  # what attends to nothing has no meaning
        return feed

    def _run(self, feed: Arrays) -> Arrays | None:
        try:
            results = self._engine.run(feed)
            self._engine.synchronize()
        except (InputError, ModelError):
            return None
        return results

    def _has_rows_of_its_own(self, port: Port) -> bool:
        if _axes(port)[0] == _axes(self._inputs[0])[0]:
            return False
        return self._run(self._request(2) | {port.name: self._request(3)[port.name]}) is not None

    def _agrees(self, requests: list[dict[str, NDArray[Any]]], pad_axis: str | None = None) -> bool:
        """The last request is the longest."""

        def padded(array: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
            return np.pad(array, [(0, 0), *((0, n) for n in np.subtract(like.shape, array.shape)[1:])])

        joined = {
            name: np.concatenate([padded(request[name], longest) for request in requests])
            for name, longest in requests[-1].items()
        }
        together, start = self._run(joined), 0
        for request in requests:
            alone, rows = self._run(request), len(next(iter(request.values())))
            if together is None or alone is None:
                return False
            for port in self._engine.outputs:
                whole, expected = together[port.name], alone[port.name]
                if not isinstance(whole, np.ndarray) or whole.ndim == 0 or whole.ndim != expected.ndim:
                    return False
                cuts = zip(_axes(port)[1:], expected.shape[1:], strict=False)
                part = (
                    slice(start, start + rows),
                    *(slice(n if axis == pad_axis else None) for axis, n in cuts),
                )
                if not _is_close(whole[part], expected, self._is_reduced):
                    return False
            start += rows
        return True


def can_batch(engine: Engine) -> bool:
    """Whether requests that differ only in their first axis get the same answers when joined along it."""
    return len(engine.state) == 0 and BatchingTrial(engine, {}).obstacle_to_rows() is None
