"""Made-up arrays for a model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from castiron._runtime.ports import Port


def random_input(port: Port, shape: Sequence[int], generator: np.random.Generator) -> Any:
    if port.is_optional:
        return None
    # Zeros and ones are valid as ids, masks and flags alike.
    is_whole = np.dtype(port.dtype).kind in "biu"
    array = np.asarray(generator.integers(0, 2, shape) if is_whole else generator.standard_normal(shape))
    return [array.astype(port.dtype)] if port.is_sequence else array.astype(port.dtype)
