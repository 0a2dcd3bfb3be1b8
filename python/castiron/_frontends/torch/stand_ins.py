"""Library modules that do not trace to what they do when they run."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch
from torch import nn

from castiron._frontends.torch import detectors, numpy_sizes, packed
from castiron._frontends.torch.isolation import replaced


def _encode(
    encoder: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """In inference, `nn.TransformerEncoder` drops the padded steps and gives zeros for them."""
    padding = src_key_padding_mask
    drops_padding = (
        padding is not None
        and mask is None
        and src.dim() == 3
        and not encoder.layers[0].training
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
    )
    if not drops_padding:
        return nn.TransformerEncoder.forward(encoder, src, mask, padding, is_causal)
    is_padded = padding != 0
    dropped = is_padded.cumsum(1) > 0
    if getattr(encoder, "mask_check", True):  # nothing is dropped unless all padding is on the right
        dropped = dropped & (dropped == is_padded).all()
    padding = padding | dropped if padding.dtype == torch.bool else padding.masked_fill(dropped, -torch.inf)
    output = src.masked_fill(dropped[..., None], 0)
    for layer in encoder.layers:
        output = layer(output, src_key_padding_mask=padding, is_causal=bool(is_causal))
    output = output.masked_fill(dropped[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _fake_quantize(quantizer: Any, x: torch.Tensor) -> torch.Tensor:
    """With its observer off. The original branches on its buffers."""
    grid, observer = (quantizer.scale, quantizer.zero_point), quantizer.activation_post_process
    if quantizer.is_per_channel:
        y = torch.fake_quantize_per_channel_affine(
            x, *grid, quantizer.ch_axis, observer.quant_min, observer.quant_max
        )
    else:
        y = torch.fake_quantize_per_tensor_affine(x, *grid, observer.quant_min, observer.quant_max)
    return torch.where(quantizer.fake_quant_enabled[0] == 1, y, x)


def _is_frozen_quantizer(module: Any) -> bool:
    library = sys.modules.get("torch.ao.quantization.fake_quantize")
    kinds = (library.FakeQuantize, library.FusedMovingAvgObsFakeQuantize) if library else ()
    return type(module) in kinds and not module.observer_enabled[0]


def _leave_parameters_apart() -> None:
    """Flattening them for cuDNN cannot be traced, and would move them from the memory that a refit writes."""


def _has_capturing_hooks(model: nn.Module) -> bool:
    return any(getattr(part, "_output_capturing_hooks_installed", False) for part in model.modules())


def install(root: nn.Module) -> None:
    """Changes a private copy."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    for module in root.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        if type(module).forward is nn.TransformerEncoder.forward and vars(module).get("use_nested_tensor"):
            vars(module).setdefault("forward", functools.partial(_encode, module))
        if _is_frozen_quantizer(module):
            vars(module).setdefault("forward", functools.partial(_fake_quantize, module))
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_parameters_apart
        # These hooks would otherwise be installed by the first call, and count as a change. A part that has
        # its own already would get them again, and then record each hidden state twice.
        if capturing and getattr(module, "_can_record_outputs", None) and not _has_capturing_hooks(module):
            capturing.maybe_install_capturing_hooks(module)


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch would compare the mask with a causal one, only to choose a kernel."""
    return is_causal is True


def _move(
    module: nn.Module, *args: Any, plain: Callable[..., nn.Module] = nn.Module.to, **kwargs: Any
) -> nn.Module:
    """Some models move a layer at each call to where it already is. Export cannot trace even that."""
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    moves_no_more = all(
        type(part)._apply in (nn.Module._apply, nn.RNNBase._apply) for part in module.modules()
    )
    is_there = (
        moves_no_more
        and layout is None
        and all(
            device in (None, x.device)
            and (dtype in (None, x.dtype) or not (x.is_floating_point() or x.is_complex()))
            for x in (*module.parameters(), *module.buffers())
        )
    )
    return module if is_there else plain(module, *args, **kwargs)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Replaces libraries' functions, while the model is traced."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal))
        stack.enter_context(replaced(nn.Module, "to", _move))
        for library in (detectors, numpy_sizes, packed):
            library.patch(stack)
        yield


def derived_attributes(module: nn.Module) -> Set[str]:
    """Those that PyTorch computes from the parameters again before each use."""
    hooks = [
        hook for hook in module._forward_pre_hooks.values() if type(hook).__module__.startswith("torch.nn.")
    ]
    names = {getattr(hook, field, "") for hook in hooks for field in ("name", "_tensor_name")}
    return names | ({"_flat_weights", "_flat_weight_refs"} if isinstance(module, nn.RNNBase) else set())
