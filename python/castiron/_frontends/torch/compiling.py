"""`castiron.compile` for PyTorch's kinds of model."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.utils import _pytree

from castiron import _core
from castiron._frontends.torch import axes, given
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.export import Exported, NotExportable, user_inputs
from castiron._frontends.torch.exports import Exports
from castiron._frontends.torch.module_exports import ModuleExports
from castiron._frontends.torch.modules import ModuleCompiler, arguments_taken, gpu_of
from castiron._frontends.torch.piecewise import Deferred, in_pieces
from castiron._frontends.torch.program import TorchProgram
from castiron._frontends.torch.regions import whole_source
from castiron._frontends.torch.settings import make_settings
from castiron._frontends.torch.snapshot import Snapshot
from castiron._frontends.torch.weights import Weights
from castiron._runtime.convention import by_name
from castiron._runtime.errors import InputError, UnsupportedError
from castiron._runtime.executor import Executor
from castiron._runtime.options import names_in


def split_example(example_inputs: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,), {}


def compile_exported(exported: Exported, options: dict[str, Any], **policy: Any) -> Exports:
    options = dict(options)
    shapes, outputs = options.pop("shapes", None), names_in("outputs", options.pop("outputs", None))
    program = exported.program
    traced = [node.meta.get("val") for node in user_inputs(program)]
    home, weights = gpu_of([*program.state_dict.values(), *traced]), Weights()
    exported = dataclasses.replace(exported, program=given.with_own_tensors(program, weights))
    settings = make_settings(home, options, weights=weights, **policy)
    captured = capture(exported, settings.converters, settings.left_to_pytorch, outputs)
    for state in captured.states:
        settings.weights.release(state)
    ranks = {
        name: getattr(node.meta["val"], "ndim", 0)
        for name, node in zip(captured.convention.inputs, captured.inputs, strict=False)
    }
    declared = axes.with_shapes({}, shapes, ranks)
    compiled = TorchProgram(captured, settings, declared)
    if program.example_inputs:
        leaves = captured.convention.match(by_name(captured.convention.positional, *program.example_inputs))
        if leaves and not any(map(is_fake, leaves)):
            compiled.dry_run(leaves)
    return Exports(compiled, None, declared)


def source_of_program(program: Any) -> _core.Source:
    if not isinstance(program, ExportedProgram):
        raise UnsupportedError(
            "a TorchScript model records no shapes. Compile it with an example, and save that."
        )
    settings = make_settings(None, {"device": "cpu"})
    return whole_source(capture(given.adopt(program), settings.converters, (), ()), settings, {})[0]


def compile_module(
    model: torch.nn.Module | Snapshot,
    named: dict[str, Any],
    dynamic_shapes: Any,
    options: dict[str, Any],
    **policy: Any,
) -> Executor:
    options = dict(options)
    shapes, outputs = options.pop("shapes", None), names_in("outputs", options.pop("outputs", None))
    snapshot = model if isinstance(model, Snapshot) else Snapshot(model)
    home = snapshot.home or gpu_of(_pytree.tree_leaves(named))
    settings = make_settings(home, options, weights=snapshot.weights, **policy)
    declared = axes.from_dynamic_shapes(
        snapshot.module, arguments_taken(snapshot.module), named, dynamic_shapes
    )
    compiler = ModuleCompiler(snapshot, settings, declared, outputs)
    if isinstance(snapshot.module, torch.jit.ScriptModule):
        return compiler.executor(named, shapes)
    try:
        exports = ModuleExports(compiler.first_program(named, shapes), compiler, snapshot)
        exports.prepare_for(named)
    except NotExportable as error:
        if not settings.fallback or outputs:
            raise
        return in_pieces(compiler, snapshot, named, error)
    return exports


def compile_torch(
    model: Any, example_inputs: Any, dynamic_shapes: Any, options: dict[str, Any], **policy: Any
) -> Executor:
    """`options` are those of `castiron.compile`, and `policy` the rest of the Settings."""
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("dynamic_shapes does not apply to an exported program. Give it to torch.export.")
        return compile_exported(given.adopt(model), options, **policy)
    model = getattr(model, "_orig_mod", model)  # what torch.compile has wrapped
    warn_if_training(model)
    positional = arguments_taken(model)

    if example_inputs is not None:
        named = by_name(positional, *split_example(example_inputs))
        return compile_module(model, named, dynamic_shapes, options, **policy)
    if isinstance(model, torch.jit.ScriptModule):
        snapshot = Snapshot(model)
        return Deferred(
            positional,
            snapshot.weights,
            lambda named: compile_module(snapshot, named, dynamic_shapes, options, **policy),
        )
    raise InputError(
        "a PyTorch module needs example_inputs: a tensor, a tuple, or a dict of keyword arguments."
    )


def warn_if_training(model: torch.nn.Module) -> None:
    # What `ExportedProgram.module()` gives cannot be put in eval mode.
    if getattr(model, "training", False) and not isinstance(model, torch.fx.GraphModule):
        warnings.warn(
            "the model is in training mode, so any dropout stays on and batch norms use each batch's "
            "statistics. Call model.eval() first.",
            stacklevel=4,
        )
