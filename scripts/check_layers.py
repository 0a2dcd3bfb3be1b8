"""Checks that the C++ and Python layers depend one way, as docs/architecture.md says, and that no Python
modules import each other in a circle. Imports inside functions count; those only for type checking do not."""

import ast
import graphlib
import pathlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

Layers = Mapping[str, Sequence[str]]

# Each layer may use those listed, and whatever they may.
CPP_LAYERS: Layers = {
    "support": [],
    "ir": ["support"],
    "builder": ["ir"],
    "stages": ["ir"],
    "import": ["builder", "stages"],
    "passes": ["builder"],
    "schedule": ["ir"],
    "backend": ["schedule"],
    "engine": ["import", "passes", "backend"],
    "generate": ["engine"],
    "api": ["generate"],
}
PYTHON_LAYERS: Layers = {
    "_core": [],
    "_runtime": ["_core"],
    "_frontends": ["_runtime"],
    "_compile": ["_frontends"],
    "_generation": ["_frontends"],
    "_load": ["_compile", "_generation"],
    "_refit": ["_frontends"],
    "_tools.verify": ["_compile"],
    "_tools.random_inputs": ["_runtime"],
    "_tools.batching": ["_tools.random_inputs"],
    "": ["_load", "_refit", "_tools.verify", "_tools.batching"],  # the package itself
    "_tools": [""],
    "__main__": ["_tools"],
    "compat": [""],
    "onnx_backend": [""],
    "onnxruntime_provider": ["_runtime"],
}


def may_use(layers: Layers, user: str, used: str) -> bool:
    return user == used or any(may_use(layers, lower, used) for lower in layers.get(user, ()))


def cpp_faults(sources: pathlib.Path) -> Iterator[str]:
    for path in sorted(sources.glob("*/**/*.*")):
        user = path.relative_to(sources).parts[0]
        if user not in CPP_LAYERS:
            yield f"{path}: {user} is not a layer"
        for used in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE):
            if used in CPP_LAYERS and not may_use(CPP_LAYERS, user, used):
                yield f"{path}: {user} may not include {used}"


def imports_in(node: ast.AST, package: list[str]) -> Iterator[list[str]]:
    """The dotted path of each thing imported, which need not be a module."""
    if isinstance(node, ast.Import):
        yield from (alias.name.split(".") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = package[: len(package) + 1 - node.level] if node.level else []
        yield from (
            [*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names
        )
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if isinstance(node, ast.If) and is_for_types else ast.iter_child_nodes(node):
        yield from imports_in(child, package)


def longest_prefix(parts: Sequence[str], known: Mapping[str, object]) -> str:
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((prefix for prefix in prefixes if prefix in known), "")


def python_faults(package: pathlib.Path) -> Iterator[str]:
    paths = {
        ".".join(part for part in path.relative_to(package).with_suffix("").parts if part != "__init__"): path
        for path in sorted([*package.rglob("*.py"), *package.rglob("*.pyi")])
    }
    graph = {}
    for module, path in paths.items():
        imports = imports_in(ast.parse(path.read_text()), [*path.parent.relative_to(package.parent).parts])
        graph[module] = {longest_prefix(parts[1:], paths) for parts in imports if parts[0] == package.name}
        user = longest_prefix(module.split("."), PYTHON_LAYERS)
        if module and not user:
            yield f"{path}: it is in no layer"
        for used in sorted(graph[module]):
            if not may_use(PYTHON_LAYERS, user, longest_prefix(used.split("."), PYTHON_LAYERS)):
                yield f"{path}: {user or package.name} may not import {used or package.name}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a circle of imports: {' -> '.join(module or package.name for module in error.args[1][::-1])}"


def main(root: pathlib.Path) -> int:
    faults = [*cpp_faults(root / "src"), *python_faults(root / "python" / "castiron")]
    for fault in faults:
        print(fault)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(pathlib.Path(sys.argv[1]) if sys.argv[1:] else pathlib.Path(__file__).parents[1]))
