"""The public interface, which is what the pages under docs/reference/ name with ``:::``.

``AtRunTime`` is the griffe extension through which mkdocstrings sees it. Running this file prints
the interface, a name to a line, in the form of tests/released.txt.
"""

import ast
import contextlib
import inspect
import io
import pkgutil
import re
from functools import cache
from pathlib import Path

import griffe

import tilewise as tw
from tilewise.cli.arguments import parse

PAGES = sorted(Path(__file__).parent.glob("reference/*.md"))
NAMED = [path for page in PAGES for path in re.findall(r"(?m)^::: (\S+)", page.read_text("utf-8"))]
SOURCE = Path(tw.__file__).parent
# These import optional packages, so they are known from their source alone.
NOT_IMPORTED = ("tilewise.testing", "tilewise.torch")


class AtRunTime(griffe.Extension):
    """Replaces each public function by what Python says of it.

    Griffe reads the source, so it cannot see the functions that factories make, the methods that
    are installed on arrays, or the values of defaults.
    """

    def on_package(self, *, pkg, **_):
        if pkg.name != "tilewise":
            return
        tree = pkg.modules_collection
        for path in NAMED:
            if not path.startswith(NOT_IMPORTED) and inspect.ismodule(pkgutil.resolve_name(path)):
                # A module's entry shows those of its names that have no entry of their own.
                names = [name for name in exported(path) if f"{path}.{name}" not in NAMED]
                tree[path].exports = names
        for path in paths(tree):
            home, _, name = path.rpartition(".")
            if path.startswith(NOT_IMPORTED):
                _drop_annotations(tree[path])
            elif inspect.isclass(thing := pkgutil.resolve_name(path)):
                _inspect_class(target(tree[path]), thing)
            elif inspect.isroutine(thing):
                tree[home].set_member(name, _function(name, thing))
            else:
                tree[home].set_member(name, griffe.Attribute(name, value=_literal(thing)))


def exported(module):
    # NumPy's functions are not in ``tilewise.__all__``, since some would shadow Python's own.
    names = dir(tw) if module == "tilewise" else pkgutil.resolve_name(module).__all__
    return [name for name in names if not name.startswith("_")]


def paths(tree):
    """The path of each public function, class and constant."""
    for path in NAMED:
        if path.startswith(NOT_IMPORTED) or not inspect.ismodule(pkgutil.resolve_name(path)):
            yield path
        else:
            yield from (f"{path}.{name}" for name in tree[path].exports)


def target(entry):
    return entry.final_target if entry.is_alias else entry


def members(kind, inherited=False):
    """The members of a class that look public; by default without those that any array has."""
    found = kind.members if kind.name == "SparseArray" and not inherited else kind.all_members
    return {name: member for name, member in found.items() if not name.startswith("_")}


def described(entry, *kinds):
    """The names that these kinds of section describe in a docstring."""
    sections = entry.docstring.parse("google", warnings=False) if entry.docstring else ()
    return [item.name for part in sections if part.kind.value in kinds for item in part.value]


def _inspect_class(kind, thing):
    # Griffe misses the attributes that are assigned several to a line.
    for base in [kind, *kind.mro()]:
        for node in ast.walk(ast.parse(base.source)):
            is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_stored and ast.unparse(node.value) == "self" and node.attr not in base.members:
                base.set_member(node.attr, griffe.Attribute(node.attr))
    for name in members(kind):
        if inspect.isfunction(method := inspect.getattr_static(thing, name, None)):
            kind.set_member(name, _function(name, method))
            # A function that also serves as a method has another name for this parameter.
            kind[name].parameters[0].name = "self"
    if not issubclass(thing, Exception | str):  # These have no signature.
        kind.extra["tilewise"]["constructor"] = _function("__init__", thing)
    # The objects of a class without ``Args`` are made by tilewise, so its signature is not shown.
    for base in [kind, *kind.mro()]:
        if not described(base, "parameters"):
            base.members.pop("__init__", None)
    if described(kind, "parameters"):
        kind.set_member("__init__", _function("__init__", thing))
        kind["__init__"].docstring = None


def _function(name, thing):
    parameters = [
        griffe.Parameter(
            p.name,
            kind=griffe.ParameterKind[p.kind.name.lower()],
            default=None if p.default is p.empty else _literal(p.default),
        )
        for p in inspect.signature(thing).parameters.values()
        if not p.name.startswith("_")
    ]
    options = {"parser": "google", "parser_options": {"warn_missing_types": False}}
    docstring = griffe.Docstring(thing.__doc__, **options) if thing.__doc__ else None
    return griffe.Function(name, parameters=griffe.Parameters(*parameters), docstring=docstring)


def _literal(value):
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return "..."
    return repr(value).replace("'", '"')


def _drop_annotations(function):
    target(function).returns = None
    for parameter in function.parameters:
        parameter.annotation = None


@cache
def loaded():
    extensions = griffe.load_extensions("dataclasses", AtRunTime)
    return griffe.load("tilewise", search_paths=[SOURCE.parent], extensions=extensions)


def entries():
    """Each public path, with what griffe knows of it."""
    tree = loaded().modules_collection
    return {path: target(tree[path]) for path in paths(tree)}


def signatures(everything=False):
    """Each public name, with its parameters or its value. Members count if they are documented.

    With ``everything``, so do the undocumented ones, and all constructors.
    """
    found = {}
    for path, entry in entries().items():
        # A class that no public module exports has no path that will last.
        name = path if path.startswith(NOT_IMPORTED) or _home(path) in NAMED else entry.name
        found[name] = _signature(entry)
        if entry.is_class:
            constructor = entry.extra["tilewise"].get("constructor")
            if constructor and (everything or described(entry, "parameters")):
                found[name] = _signature(constructor)
            thing = pkgutil.resolve_name(path)
            found |= {f"{name}.{special}": "" for special in _special_methods(thing)}
            for key, member in members(entry, everything).items():
                if everything or is_documented(entry, key):
                    found[f"{name}.{key}"] = _signature(target(member))
            if issubclass(thing, Exception):
                found[f"{name}.code"] = f" = {_literal(thing.code)}"
    return found | dict.fromkeys(_words(), "")


def is_documented(kind, name):
    classes = [kind, *kind.mro()]
    return bool(kind.all_members[name].docstring) or any(
        name in described(base, "parameters", "attributes") for base in classes
    )


def _home(path):
    return path.removesuffix(".normal").removesuffix(".uniform").rpartition(".")[0]


def _signature(entry):
    if entry.is_function:
        return re.sub(r"^f\((self(, )?(/(, )?)?)?", "(", str(entry.signature(name="f")))
    return f" = {entry.value}" if entry.is_attribute and entry.parent.is_module else ""


def _special_methods(thing):
    ours = [base for base in thing.__mro__ if base.__module__.startswith("tilewise")]
    routine = {"__new__", "__init__", "__post_init__", "__repr__", "__setstate__"}
    for name, method in (item for base in ours for item in vars(base).items()):
        code = getattr(inspect.unwrap(getattr(method, "fget", method)), "__code__", None)
        is_ours = code is not None and Path(code.co_filename).is_relative_to(SOURCE)
        if is_ours and name.startswith("__") and name not in routine:
            yield name


def _words():
    """The environment variables, and the flags of each command."""
    for path in SOURCE.rglob("*.py"):
        yield from re.findall(r'"(TILEWISE_[A-Z_]+)"', path.read_text("utf-8"))
    for command in [[], *([name] for name in re.search("{(.*?)}", _help())[1].split(","))]:
        for flag in re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", _help(*command)):
            yield " ".join(["tilewise", *command, flag])


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        parse([*command, "--help"])
    return text.getvalue()


if __name__ == "__main__":
    print(*sorted(name + rest for name, rest in signatures().items()), sep="\n")
