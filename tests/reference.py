"""Writes docs/reference.md from the public names: ``python tests/reference.py``.

Nothing here lists names by hand, so whatever becomes public by accident shows up on the page.
"""

import argparse
import ast
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

import tilewise as tw

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
SOURCE = Path(tw.__file__).parent
HEAD = """# Reference

Every public name, with its signature. All else is private, including the modules that are not named
here. `help(name)` has more, and the pages that are linked explain them. `python tests/reference.py`
writes this page, and a test holds the code to it.
"""
# Each module, with the pages that explain it.
MODULES = {
    "tilewise": "arrays expressions numpy structure symmetry nested settings files",
    "tilewise.linalg": "linalg",
    "tilewise.array_api.linalg": "numpy",
    "tilewise.array_api.fft": "numpy",
    "tilewise.solvers": "solvers",
    "tilewise.sparse": "sparse",
    "tilewise.chem": "ccsd fcidump pyscf",
    "tilewise.chem.wick": "wick",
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
    "Operator",
    "Equation",
    "Handle",
    "CutPasses",
    "Timing",
    "Context",
    *("DeviceArray", "Function", "Stream", "Settings", "Instruction", "Placement", "Dim"),
    *("Map", "Reduction", "Contraction", "GroupedContraction", "Matrices"),
}
# What tilewise's own planner and kernels use of the tables, and other back ends may not count on.
FOR_OUR_USE = {
    "Map": "elements flops nbytes traffic",
    "Reduction": "elements flops nbytes traffic",
    "Contraction": "flops nbytes traffic",
    "GroupedContraction": "depths flops gathered nbytes spans traffic",
    "Matrices": "elements",
    "Placement": "take",
    "Settings": "kernels",
    "Vector": "part",
}
# Special names that every class, or every dataclass, has.
UNREMARKABLE = {
    *("annotations", "class_getitem", "dict", "doc", "eq", "firstlineno", "getnewargs", "hash"),
    *("init", "match_args", "module", "new", "post_init", "replace", "repr", "slots", "str"),
    *("delattr", "getstate", "setattr", "setstate", "subclasshook", "weakref", "annotate_func"),
}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("tilewise")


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


def first_paragraph(text):
    text = (text or "").strip().split("\n\n")[0]
    text = " ".join(text.replace("``", "`").replace("|", "\\|").split())
    return re.sub(":(func|meth|class|attr):", "", text)


def summary(thing):
    is_pythons = (thing.__doc__ or "").startswith(f"{getattr(thing, '__name__', '')}(")
    return "" if is_pythons else first_paragraph(thing.__doc__)


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def set_on_self(kind):
    """The attributes that the methods of a class give to its instances."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    except (OSError, TypeError):
        return []
    stores = (n for n in ast.walk(tree) if isinstance(getattr(n, "ctx", None), ast.Store))
    return [n.attr for n in stores if getattr(getattr(n, "value", None), "id", None) == "self"]


def members(kind):
    """What tilewise's own classes give this one, less what any array has."""
    own = [base for base in kind.__mro__ if is_ours(base)]
    if tw.Array in kind.__mro__[1:]:
        own = [base for base in own if base not in tw.Array.__mro__]
    fields = {n: None for base in own for n in (*inspect.get_annotations(base), *set_on_self(base))}
    defined = {name: value for base in reversed(own) for name, value in vars(base).items()}
    # What only sparse arrays have is listed with them.
    defined = {name: x for name, x in defined.items() if getattr(x, "_usual", True)}
    return dict(sorted((fields | defined).items()))


def class_rows(name, kind, has_constructor):
    everything = members(kind)
    hidden = FOR_OUR_USE.get(name, "").split()
    found = {n: x for n, x in everything.items() if not n.startswith("_") and n not in hidden}
    methods = {n: getattr(kind, n) for n in found if inspect.isroutine(getattr(kind, n, 0))}
    methods = {n: method for n, method in methods.items() if callable(method)}
    special = [
        n
        for n, x in everything.items()
        if re.fullmatch("__.*__", n) and n[2:-2] not in UNREMARKABLE and hasattr(x, "__get__")
    ]
    text = [summary(kind)]
    if issubclass(kind, Exception):
        text.insert(0, f"Code `{kind.code}`.")
        found, has_constructor = {n: x for n, x in found.items() if n != "code"}, False
    text += [
        f"Attributes: {quoted(fields)}." for fields in [sorted(found.keys() - methods)] if fields
    ]
    text += [f"Protocols: {quoted(special)}."] if special else []
    has_constructor = has_constructor and not vars(kind).get("_is_protocol")
    yield f"`{name}{signature(kind) if has_constructor else ''}`", " ".join(text).strip()
    for method, function in methods.items():
        has_self = not isinstance(found[method], staticmethod | classmethod)
        yield f"`{name}.{method}{signature(function, has_self)}`", summary(function)


def rows(module, names, prefix=""):
    for name in names:
        thing = getattr(module, name)
        if inspect.isclass(thing):
            yield from class_rows(name, thing, name not in MADE_FOR_US)
        elif callable(thing) and is_ours(thing):
            yield f"`{prefix}{name}{signature(thing)}`", summary(thing)
            attached = [n for n in getattr(thing, "__dict__", ()) if not n.startswith("_")]
            yield from rows(thing, attached, f"{name}.")
        elif inspect.ismodule(thing):
            yield f"`{name}`", "The module below."
        else:
            yield f"`{name}`", f"`{thing!r}`" if isinstance(thing, int | str) else ""


def torch_rows():
    """From the source, since PyTorch may not be installed."""
    tree = ast.parse((SOURCE / "torch.py").read_text("utf-8"))
    exported = next(n.value for n in tree.body if ast.unparse(n).startswith("__all__ ="))
    functions = {n.name: n for n in tree.body if isinstance(n, ast.FunctionDef)}
    for function in map(functions.__getitem__, ast.literal_eval(exported)):
        for argument in ast.walk(function.args):
            argument.annotation = None
        call = f"`{function.name}({ast.unparse(function.args)})`"
        yield call, first_paragraph(ast.get_docstring(function))


def results_of(thing):
    """The classes of tilewise's that a function returns, or that a class's members give."""
    if inspect.isclass(thing):
        for name, member in members(thing).items():
            if not name.startswith("_") and member is not None:
                member = getattr(member, "fget", None) or getattr(member, "func", None) or member
                yield from results_of(member) if inspect.isfunction(member) else ()
        hints = [x for n, x in inspect.get_annotations(thing).items() if not n.startswith("_")]
    else:
        thing = inspect.unwrap(thing)
        hints = [getattr(thing, "__annotations__", {}).get("return")]
    if not is_ours(thing):
        return
    module = import_module(thing.__module__)
    for name in re.findall(r"[\w.]+", " ".join(map(str, hints))):
        home, _, name = name.rpartition(".")
        kind = getattr(import_module(home) if home.startswith("tilewise") else module, name, None)
        yield from [kind] if inspect.isclass(kind) and is_ours(kind) else []


def unnamed_results(exported):
    """Classes that users meet, though no module exports them."""
    # Array.blocks names its class only for type checkers.
    waiting, seen = [*filter(callable, exported), type(tw.Array().blocks)], []
    for thing in waiting:
        if not any(thing is known for known in seen):
            seen.append(thing)
            waiting += results_of(thing)
    kinds = (x for x in seen if inspect.isclass(x) and not any(x is y for y in exported))
    return sorted(kinds, key=lambda kind: kind.__name__)


def command_rows():
    """Of the parsers that the command line builds as it reads each command."""
    parsers = {}

    def note(parser, *_):
        parsers[parser.prog] = parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers.update({p.prog: p for p in action.choices.values()})
                commands[:] = action.choices

    commands, usual = [], argparse.ArgumentParser.parse_args
    argparse.ArgumentParser.parse_args = note
    try:
        parse = import_module("tilewise.cli.arguments").parse
        parse([])
        parse(list(commands))
    finally:
        argparse.ArgumentParser.parse_args = usual
    for name, parser in parsers.items():
        actions = [a for a in parser._actions if not isinstance(a, argparse._SubParsersAction)]
        words = (word for a in actions for word in a.option_strings or [a.metavar or a.dest])
        yield f"`{name}`", quoted(words)


def in_source(pattern):
    texts = (path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    return sorted({word for text in texts for word in re.findall(pattern, text)})


def table(lines, head="| Name | |"):
    return f"{head}\n|---|---|\n" + "".join(f"| {name} | {text} |\n" for name, text in lines)


def text():
    parts, exported = [HEAD], []
    for name, pages in MODULES.items():
        module = import_module(name)
        links = ", ".join(f"[{page}]({page}.md)" for page in pages.split())
        parts.append(f"## `{name}`\n\nSee {links}.\n\n{table(rows(module, module.__all__))}")
        exported += [getattr(module, name) for name in module.__all__]
    parts.append(f"## `tilewise.torch`\n\nSee [numpy](numpy.md).\n\n{table(torch_rows())}")
    calls = {}
    for name in sorted({*dir(tw)} - {*tw.__all__, "__version__"}):
        calls.setdefault(f"`{signature(getattr(tw, name))}`", []).append(f"`{name}`")
    lines = ((" ".join(names), call) for call, names in calls.items())
    parts.append(
        "## NumPy's functions\n\nThese are in `tilewise` too, and mean what they do in NumPy; see "
        f"[numpy](numpy.md).\n\n{table(lines, '| Names | Arguments |')}"
    )
    results = (row for x in unnamed_results(exported) for row in class_rows(x.__name__, x, False))
    parts.append(
        "## Results\n\nThe functions above give objects of these classes. Their members are "
        f"public; their names and\nconstructors are not.\n\n{table(results)}"
    )
    words = {
        "[Options](settings.md#options)": tw.get_options(),
        "[Error codes](settings.md#errors)": in_source(r'(?m)^    code\b[^=\n]*= "([A-Z_]+)"'),
        "Environment variables": in_source(r'"(TILEWISE_[A-Z_]+)"'),
    }
    lines = [*((kind, quoted(names)) for kind, names in words.items()), *command_rows()]
    parts.append(f"## Options, codes and commands\n\n{table(lines, '| | Words |')}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
