"""Notices when tensors that an engine has copied are changed."""

import operator
from collections.abc import Sequence

import torch

_version = operator.attrgetter("_version")


class Watch:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._counted = [not tensor.is_inference() for tensor in tensors]
        self._seen = self._look(tensors)

    def _look(self, tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        versions = (
            list(map(_version, tensors))
            if all(self._counted)
            else [x._version if counted else 0 for x, counted in zip(tensors, self._counted, strict=True)]
        )
        return versions, list(map(torch.Tensor.data_ptr, tensors))

    def has_changed(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._look(tensors) != self._seen

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        before, now = (list(zip(*state, strict=True)) for state in (self._seen, self._look(tensors)))
        return [position for position, state in enumerate(now) if state != before[position]]
