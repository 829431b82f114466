"""Writes docs/reference.md from the public names: ``python tests/reference.py``."""

import ast
import inspect
from importlib import import_module
from pathlib import Path

import tilewise as tw

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
HEAD = """# Reference

Every public name, with its signature. All else is private. `help(name)` has more, and the pages
that are linked explain them. `python tests/reference.py` writes this page, and a test holds the
code to it.
"""
# Each module, with the pages that explain it.
MODULES = {
    "tilewise": "arrays expressions numpy structure symmetry nested settings files",
    "tilewise.linalg": "linalg",
    "tilewise.solvers": "solvers",
    "tilewise.sparse": "sparse",
    "tilewise.chem": "ccsd fcidump",
    "tilewise.logic": "logic",
    "tilewise.compute": "backends tasks gpu",
    "tilewise.compute.cuda": "cuda-layer",
    "tilewise.testing": "backends",
}
# Classes whose constructors are not public.
MADE_FOR_US = {
    "Expression",
    "SparseArray",
    "Hamiltonian",
    "Handle",
    "CutPasses",
    "Timing",
    "Context",
}


def signature(thing, skip=0):
    """Without annotations, and with defaults that read the same everywhere."""
    try:
        parameters = list(inspect.signature(thing).parameters.values())[skip:]
    except (TypeError, ValueError):
        return ""

    def plain(parameter):
        parameter = parameter.replace(annotation=parameter.empty)
        if parameter.default is parameter.empty:
            return parameter
        try:
            ast.literal_eval(repr(parameter.default))
        except (SyntaxError, ValueError):
            return parameter.replace(default=...)
        return parameter

    shown = [plain(p) for p in parameters if not p.name.startswith("_")]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...").replace("'", '"')


def summary(thing):
    text = (thing.__doc__ or "").strip().split("\n\n")[0]
    if text.startswith(f"{getattr(thing, '__name__', '')}("):  # written by Python, not by us
        return ""
    text = " ".join(text.replace("``", "`").replace("|", "\\|").split())
    for role in (":func:", ":meth:", ":class:"):
        text = text.replace(role, "")
    return text


def members(kind):
    """The public attributes that tilewise's own classes give this one, less those of any array."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("tilewise")]
    if kind is not tw.Array:
        own = [base for base in own if base not in tw.Array.__mro__]
    fields = {name: None for base in own for name in inspect.get_annotations(base)}
    defined = {name: value for base in reversed(own) for name, value in vars(base).items()}
    return {name: x for name, x in sorted((fields | defined).items()) if not name.startswith("_")}


def rows(module, names):
    for name in names:
        thing = getattr(module, name)
        if inspect.isclass(thing) and issubclass(thing, Exception):
            yield f"`{name}`", f"Code `{thing.code}`. {summary(thing)}"
        elif inspect.isclass(thing):
            found = members(thing)
            methods = {
                n: getattr(thing, n) for n in found if inspect.isroutine(getattr(thing, n, 0))
            }
            methods = {n: method for n, method in methods.items() if callable(method)}
            fields = ", ".join(f"`{n}`" for n in found if n not in methods)
            call = (
                ""
                if name in MADE_FOR_US or thing.__dict__.get("_is_protocol")
                else signature(thing)
            )
            yield f"`{name}{call}`", f"{summary(thing)} {fields and 'Attributes: '}{fields}".strip()
            for method, function in methods.items():
                has_self = not isinstance(found[method], staticmethod | classmethod)
                yield f"`{name}.{method}{signature(function, has_self)}`", summary(function)
        elif callable(thing) and getattr(thing, "__module__", "").startswith("tilewise"):
            yield f"`{name}{signature(thing)}`", summary(thing)
        else:
            yield f"`{name}`", ""


def table(lines):
    return "| Name | |\n|---|---|\n" + "".join(f"| {name} | {text} |\n" for name, text in lines)


def text():
    parts = [HEAD]
    for name, pages in MODULES.items():
        module = import_module(name)
        links = ", ".join(f"[{page}]({page}.md)" for page in pages.split())
        parts.append(f"## `{name}`\n\nSee {links}.\n\n{table(rows(module, module.__all__))}")
    numpy_like = import_module("tilewise.arrays.numpy_like.namespace")
    calls = {}
    for name, function in sorted(vars(numpy_like).items()):
        if not name.startswith("_"):
            calls.setdefault(signature(function), []).append(name)
    lines = "".join(
        f"| {' '.join(f'`{n}`' for n in names)} | `{call}` |\n" for call, names in calls.items()
    )
    parts.append(
        "## NumPy's functions\n\nThese are in `tilewise` too, and mean what they do in NumPy; see "
        f"[numpy](numpy.md),\nalso for `tilewise.torch.einsum`.\n\n"
        f"| Names | Arguments |\n|---|---|\n{lines}"
    )
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
