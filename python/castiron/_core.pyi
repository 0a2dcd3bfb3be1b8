"""The C++ core. A dtype is its position in dtype_names(); a device is a CUDA ordinal, or -1 for the host."""

import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

_Array: TypeAlias = tuple[int, int, Sequence[int], int]  # address, dtype, shape, device
_Axis: TypeAlias = tuple[int | None, str]
_Port: TypeAlias = tuple[str, int | None, list[_Axis] | None]

class Device(enum.Enum):
    cpu = 0
    cuda = 1
    reference = 2

class Precision(enum.Enum):
    exact = 0
    tf32 = 1
    fp16 = 2
    bf16 = 3

class Stage(enum.Enum):
    imported = 0
    optimized = 1
    kernels = 2

class Options:
    device: Device
    ordinal: int
    architecture: int
    precision: Precision
    keep_fp32: list[str]
    outputs: list[str]
    threads: int
    tune: bool
    cache_dir: str
    def set_shape(self, name: str, axes: list[_Axis], /) -> None: ...

class Tensor:
    def __init__(self, dtype: int, shape: Sequence[int], address: int, /) -> None:
        """Copies a dense array on the host."""

class Source:
    """A model as named ops and weights. It is copied wherever it is handed over; its tensors are shared."""

    def add_input(self, name: str, dtype: int | None, axes: Sequence[_Axis] | None, /) -> None: ...
    def add_output(self, name: str, dtype: int | None, axes: Sequence[_Axis] | None, /) -> None: ...
    def add_weight(self, name: str, tensor: Tensor, /) -> None: ...
    def add_node(
        self,
        dialect: str,
        op: str,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: dict[str, Any],
        /,
        version: int = 0,
    ) -> None:
        """An attribute is a number, a string, a list of either, a Tensor or a Source."""
    def objections(self) -> list[tuple[str, str]]:
        """Each node that would be refused, and why. Subgraphs are not searched."""

class Kernel:
    kind: str
    origins: list[str]

class Call:
    def outputs(self) -> list[tuple[int, list[int]]]: ...
    def kernels(self) -> list[Kernel]: ...
    def prepare(self) -> None: ...
    def run(self, outputs: Sequence[_Array], /) -> None: ...
    def profile(self, outputs: Sequence[_Array], /) -> list[float]: ...

class Engine:
    def __init__(self, model: bytes | Source, is_path: bool, options: Options, /) -> None: ...
    def inputs(self) -> list[_Port]: ...
    def outputs(self) -> list[_Port]: ...
    def device(self) -> tuple[str, int]: ...
    def kernels(self) -> list[Kernel]: ...
    def compilations(self) -> int: ...
    def synchronize(self) -> None: ...
    def bind(self, inputs: Sequence[_Array], stream: int, /) -> Call: ...

class Borrowed:
    def __init__(self, tensor: Any, /) -> None: ...
    def fields(self) -> tuple[int, int, list[int], list[int]]: ...

def describe(
    model: bytes | Source, is_path: bool, options: Options, stage: Stage, listing: list[bytes], /
) -> None: ...
def dtype_names() -> list[str]: ...
def operators() -> list[tuple[str, str, str, str]]: ...
def cpu() -> tuple[str, int]: ...
def set_cuda_library_folders(folders: list[str], /) -> None: ...
def cuda_devices() -> list[tuple[str, int, int]]: ...
def cuda_libraries() -> list[tuple[str, str, str]]: ...
def cuda_allocate(ordinal: int, dtype: int, shape: Sequence[int], /) -> tuple[int, Any]: ...
def cuda_order_streams(ordinal: int, stream: int, waiter: int, /) -> None: ...
def cuda_download(ordinal: int, source: int, target: int, size: int, stream: int, /) -> None: ...
