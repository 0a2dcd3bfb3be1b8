"""What an engine tells of itself."""

import collections
import dataclasses
from collections.abc import Sequence

from castiron import _core
from castiron._runtime.core import Core
from castiron._runtime.text import printable

_FLOAT, _EXPANDED, _ROUNDED = 0, 1, 3  # as in QuantizedLayers::Outcome


@dataclasses.dataclass(frozen=True)
class Report:
    """What an engine was compiled to. Kernels are those of the variant compiled last.

    `compilations` counts the calls that had to compile something, and the making of the engine.
    `host_ops` are those that a GPU engine has computed on the host. `quantized` has the format of each
    matmul or convolution that is quantized, and `not_quantized` says why `quantize` left each of the others.
    """

    device: str
    precision: str
    kernel_kinds: dict[str, int]
    compilations: int
    fallback_ops: list[str]
    host_ops: list[str] = dataclasses.field(default_factory=list)
    fallback_reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    quantize: str | None = None
    quantized: dict[str, str] = dataclasses.field(default_factory=dict)
    not_quantized: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def kernels(self) -> int:
        return sum(self.kernel_kinds.values())

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.kernel_kinds.items())
        reasons = "".join(f"\n  {op}: {reason}" for op, reason in self.fallback_reasons.items())
        on_amx = (self.device, self.precision) == ("cpu", "bf16") and "AMX" in _core.cpu()[0]
        ignored = self.precision != "exact" and not self.device.startswith("cuda") and not on_amx
        notes = "".join(f"\nnote:          {note}" for note in self.notes)
        return (
            (
                f"device:        {self.device}\n"
                f"precision:     {self.precision}{' (not reduced on this device)' if ignored else ''}\n"
                f"kernels:       {self.kernels}{f' ({kinds})' if kinds else ''}\n"
                f"compilations:  {self.compilations}\n"
                f"fallback ops:  {', '.join(self.fallback_ops) or 'none'}{reasons}"
            )
            + (f"\non the host:   {', '.join(self.host_ops)}" if self.host_ops else "")
            + _layers("quantized:    ", self.quantized, self.quantize)
            + _layers("not quantized:", self.not_quantized)
            + notes
        )


def _layers(heading: str, layers: dict[str, str], mode: str | None = None) -> str:
    """Those with one description share a line."""
    if not layers and not mode:
        return ""
    lines = [f"\n{heading} {len(layers)} layer{'s' * (len(layers) != 1)}{f' ({mode})' if mode else ''}"]
    for description, count in collections.Counter(layers.values()).most_common():
        names = [printable(name) for name, own in layers.items() if own == description]
        more = f" and {count - 3} more" if count > 3 else ""
        lines.append(f"\n  {description}: {', '.join(names[:3])}{more}")
    return "".join(lines)


def _quantization_notes(device: str, mode: str | None, layers: dict[str, tuple[int, str]]) -> list[str]:
    notes = []
    if expanded := sum(outcome == _EXPANDED for outcome, _ in layers.values()):
        notes.append(
            f"quantizing does not speed up {expanded} layer{'s' * (expanded != 1)} on {device}: no kernel "
            "there would be faster, so their weights are expanded to floats when the engine is loaded"
        )
    if mode == "fp8" and all(outcome != _ROUNDED for outcome, _ in layers.values()):
        notes.append(f"{device} has no fp8 arithmetic here, so activations stay float, as with fp8_weights")
    if mode and mode != "int8" and device == "cpu":
        gains = mode == "int4_weights" and _core.cpu()[0].startswith("AVX")
        notes += [f"{mode} speeds up only matmuls of few rows, which wait for memory"] * (not gains)
    return notes


@dataclasses.dataclass(frozen=True)
class Fallback:
    """The part of a model that its own framework runs."""

    framework: str
    reasons: dict[str, str]  # by op
    advice: str  # on saving such a model
    gpu_notes: Sequence[str] = ()


def merge(cores: Sequence[Core], compilations: int, fallback: Fallback | None) -> Report:
    """One report for cores that serve a call together."""
    kinds = collections.Counter(kernel.kind for core in cores for kernel in core.compiled.kernels())
    reasons = fallback.reasons if fallback else {}
    device = cores[0].device_name if cores else fallback.framework.lower() if fallback else "not yet chosen"
    layers = {name: layer for core in cores for name, layer in _core.quantized_layers(core.compiled).items()}
    quantization = _core.quantization_of(cores[0].compiled) if cores else None
    mode = quantization.mode.name if quantization else None
    gpu_notes = list(fallback.gpu_notes) if fallback and device.startswith("cuda") else []
    return Report(
        device=device,
        precision=cores[0].compiled.precision() if cores else "exact",
        kernel_kinds=dict(kinds.most_common()),
        compilations=compilations,
        fallback_ops=sorted(reasons),
        host_ops=sorted({op for core in cores for op in core.compiled.host_ops()}),
        fallback_reasons=reasons,
        notes=gpu_notes + _quantization_notes(device, mode, layers),
        quantize=mode,
        quantized={name: text for name, (outcome, text) in layers.items() if outcome != _FLOAT},
        not_quantized={name: text for name, (outcome, text) in layers.items() if outcome == _FLOAT},
    )
