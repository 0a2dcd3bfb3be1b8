"""What the user declares about the axes of the inputs, through `dynamic_shapes` and `shapes`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from castiron._runtime.errors import InputError
from castiron._runtime.options import parse_axis


@dataclasses.dataclass(frozen=True)
class Axis:
    size: int | None = None
    name: str = ""
    low: int = 0
    high: int | None = None

    def admits(self, size: int) -> bool:
        return self.size in (None, size) and size >= self.low and (self.high is None or size <= self.high)

    def __str__(self) -> str:
        if self.size is not None:
            return str(self.size)
        return f"at least {self.low}" if self.high is None else f"from {self.low} to {self.high}"


# By input name. An integer argument that is listed, with no axes, is free.
Declared = dict[str, list[Axis]]


def _axis(dim: Any, size: int, path: str) -> Axis:
    if dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC:
        return Axis(dim if isinstance(dim, int) else size)
    if not isinstance(dim, str | torch.export.Dim | type(torch.export.Dim.AUTO)):
        raise InputError(f"dynamic_shapes gives {path!r} the axis {dim!r}; expected a Dim, a size or None.")
    low, high = getattr(dim, "min", None), getattr(dim, "max", None)
    name = dim if isinstance(dim, str) else getattr(dim, "__name__", "")
    return Axis(
        None, name, low if isinstance(low, int) and low > 2 else 0, high if isinstance(high, int) else None
    )


def _collect(value: Any, spec: Any, path: str, declared: Declared) -> None:
    if isinstance(value, torch.Tensor):
        listed = spec if isinstance(spec, Mapping | None) else dict(enumerate(spec))
        if any(not isinstance(axis, int) or not -value.ndim <= axis < value.ndim for axis in listed or ()):
            raise InputError(f"dynamic_shapes gives {path!r} the axes {spec}, but it has {value.ndim}.")
        dims = {axis % value.ndim: dim for axis, dim in (listed or {}).items()}
        declared[path] = [_axis(dims.get(axis), size, path) for axis, size in enumerate(value.shape)]
    elif type(value) is int:
        if _axis(spec, value, path).size is None:
            declared[path] = []
    elif isinstance(value, Mapping | tuple | list) or dataclasses.is_dataclass(value):
        is_listed = isinstance(value, tuple | list) and not hasattr(value, "_fields")
        items: Any = getattr(value, "_asdict", lambda: value)()
        items = dict(enumerate(items)) if is_listed else items if isinstance(items, Mapping) else vars(items)
        if isinstance(spec, tuple | list) and len(spec) == len(items):
            spec = dict(zip(items, spec, strict=True))
        if not isinstance(spec, Mapping | None) or (spec and spec.keys() - items.keys()):
            raise InputError(f"dynamic_shapes gives {spec!r} for {path or 'the arguments'}: {list(items)}.")
        for key, item in items.items():
            _collect(item, (spec or {}).get(key), f"{path}.{key}" if path else key, declared)


def _declared_by(named: dict[str, Any], dynamic_shapes: Any) -> Declared:
    declared: Declared = {}
    if dynamic_shapes is not None:
        try:
            _collect(named, dynamic_shapes, "", declared)
        except TypeError as error:
            raise InputError(f"dynamic_shapes does not fit the example inputs: {error}") from None
    return declared


def from_dynamic_shapes(
    module: torch.nn.Module, positional: list[str], named: dict[str, Any], dynamic_shapes: Any
) -> Declared:
    """Those of `*args` may be listed one by one, or together as torch.export wants them."""
    star = positional[-1][1:] if positional and positional[-1][0] == "*" else None
    starred = [name for i in range(len(named)) if (name := f"{star}_{i}") in named]
    leading = [*positional[:-1], *starred] if starred else []
    keywords = {name: value for name, value in named.items() if name not in leading}
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(
            module, tuple(named[name] for name in leading), keywords
        )
    try:
        return _declared_by(named, dynamic_shapes)
    except InputError:
        specs = dynamic_shapes
        if isinstance(specs, tuple | list) and len(specs) == len(positional) + len(keywords):
            specs = dict(zip([*positional[:-1], star, *keywords], specs, strict=True))
        together = specs.get(star) if starred and isinstance(specs, Mapping) else None
        if not isinstance(together, tuple | list) or len(together) != len(starred):
            raise
    others = {name: spec for name, spec in specs.items() if name != star}
    return _declared_by(named, others | dict(zip(starred, together, strict=True)))


def with_shapes(
    declared: Declared, shapes: Mapping[str, Sequence[Any]] | None, ranks: Mapping[str, int]
) -> Declared:
    merged = dict(declared)
    for name, axes in (shapes or {}).items():
        if name not in ranks:
            raise InputError(f"shapes names {name!r}, but the model's inputs are {list(ranks)}.")
        if isinstance(axes, str) or not isinstance(axes, Sequence) or len(axes) != ranks[name]:
            raise InputError(f"shapes must give input {name!r} a list of {ranks[name]} axes, not {axes!r}.")
        given = [Axis(*parse_axis(name, axis)) for axis in axes]
        merged[name] = [
            old if new == Axis() else new for old, new in zip(declared.get(name, given), given, strict=True)
        ]
    return merged


def check(declared: Declared, shapes: Mapping[str, Sequence[int]]) -> None:
    for name, shape in shapes.items():
        axes = declared.get(name)
        if not axes:
            continue
        if len(axes) != len(shape):
            raise InputError(
                f"input {name!r} has shape {list(shape)}, but was declared with {len(axes)} axes."
            )
        for position, (axis, size) in enumerate(zip(axes, shape, strict=True)):
            if not axis.admits(size):
                raise InputError(
                    f"input {name!r} has shape {list(shape)}, but its axis {position} was declared to be "
                    f"{axis}. Compile the model with that axis free, or with a wider range."
                )
