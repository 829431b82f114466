"""Modules import each other without cycles, and at the top unless that would load something heavy.

Imports inside functions, and those for type checkers alone, count towards cycles.
"""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tilewise

grimp = pytest.importorskip("grimp")

# What is optional or slow to load. A program with no card never needs the CUDA layer either.
HEAVY = (
    *("cuda", "cupy", "cupy_backends", "cupyx", "torch", "tilewise.compute.cuda"),
    *("llvmlite", "numba", "scipy", "threadpoolctl", "ml_dtypes", "psutil"),
    *("cotengra", "cotengrust", "h5py", "mpi4py", "pyscf"),
    *("importlib.metadata", "matplotlib", "pytest", "rich"),
)
SOURCE = Path(tilewise.__file__).parent
FILES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def test_no_module_is_in_a_cycle():
    graph = grimp.build_graph("tilewise", cache_dir=None)
    imported = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # The root names its subpackages for type checkers alone, and loads each on first use.
    imported["tilewise"] = set()
    # This raises a CycleError, which lists the modules.
    TopologicalSorter(imported).prepare()


def test_an_import_stands_in_a_function_only_to_keep_a_heavy_library_lazy():
    needless = [
        f"{module}:{line} imports {name}"
        for module in FILES
        if module != "tilewise"  # which loads each of its names on first use
        for name, line, in_function in imports_of(module)
        if in_function and heavy_loaded_by(name) <= heavy_loaded_by(module)
    ]
    assert not needless, "\n".join(needless)


def test_the_check_sees_what_is_lazy_and_what_is_heavy():
    found = {name: lazy for name, _, lazy in imports_of("tilewise.compute.host_kernel")}
    assert found["tilewise.compute.cpu.jitted.compiler"] and not found["tilewise.errors"]
    assert heavy_loaded_by("tilewise.compute.cpu.jitted.compiler") == {"llvmlite", "numba"}
    assert not heavy_loaded_by("tilewise.compute")


@cache
def heavy_loaded_by(module):
    """The heavy libraries that importing a module loads, with the packages round it."""
    loaded, pending = set(), [module]
    while pending:
        if (name := pending.pop()) and name not in loaded:
            loaded.add(name)
            pending.append(name.rpartition(".")[0])
            if name in FILES:
                pending += [other for other, _, lazy in imports_of(name) if not lazy]
    return loaded.intersection(HEAVY)


@cache
def imports_of(module):
    """For each import that runs: the module's name, the line, and whether it is in a function."""
    path = FILES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]

    def walk(node, lazy):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node.lineno, lazy) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{origin}.{alias.name}" for alias in node.names):
                yield name if name in FILES or name in HEAVY else origin, node.lineno, lazy
        else:
            test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
            for_checkers = test.endswith("TYPE_CHECKING") and not test.startswith("not ")
            for child in node.orelse if for_checkers else ast.iter_child_nodes(node):
                if not isinstance(child, ast.expr):
                    yield from walk(child, lazy or isinstance(node, ast.FunctionDef))

    return set(walk(ast.parse(path.read_text(encoding="utf-8")), False))
