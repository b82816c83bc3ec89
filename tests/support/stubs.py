"""Writes the stubs through which editors and mypy see the declared functions. `reference_page.py` runs it."""

import ast
import inspect
import subprocess
import sys
import types
import typing
from collections.abc import Sequence

from launch import ROOT

import nkern as nk
from nkern.api import functions
from nkern.infer import dtypes
from nkern.infer.arguments import Axes, ShapeLike
from nkern.infer.functions.random_keys import Key
from nkern.infer.layout.sbp import SBPLike

HEAD = "# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.\n"
ALIASES = {
    "Axes": (Axes, "nkern.infer.arguments"),
    "ShapeLike": (ShapeLike, "nkern.infer.arguments"),
    "SBPLike | None": (SBPLike | None, "nkern.infer.layout.sbp"),
    "Array": (dtypes.Array, "nkern.infer.dtypes"),
    "DTypeLike": (dtypes.DTypeLike, "nkern.infer.dtypes"),
    "DTypeLike | None": (dtypes.DTypeLike | None, "nkern.infer.dtypes"),
}
HOMES = {
    Sequence: "collections.abc",
    typing.Literal: "typing",
    typing.Any: "typing",
    Key: "nkern.infer.functions.random_keys",
}


def home(x):
    return HOMES.get(x, x.__module__)


class Source(str):
    """Text that `inspect` prints as it is."""

    __repr__ = str.__str__


def type_source(annotation, imports):
    """Return an annotation as source, adding what it needs to `imports`."""
    for name, (alias, module) in ALIASES.items():
        if annotation == alias:
            imports.add(f"from {module} import {name.split()[0]}")
            return name
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " | ".join(type_source(x, imports) for x in arguments)
    if origin is not None:
        inner = [repr(x) if origin is typing.Literal else type_source(x, imports) for x in arguments]
        return f"{type_source(origin, imports)}[{', '.join(inner)}]"
    if annotation in (None, type(None), ...):
        return "..." if annotation is ... else "None"
    if annotation.__module__ != "builtins":
        imports.add(f"from {home(annotation)} import {annotation.__name__}")
    return annotation.__name__


def definition(function, imports):
    signature = inspect.signature(function)
    parameters = [
        x.replace(annotation=Source(type_source(x.annotation, imports))) for x in signature.parameters.values()
    ]
    result = Source(type_source(signature.return_annotation, imports))
    summary = function.__doc__.partition("\n")[0]
    return f'def {function.__name__}{inspect.Signature(parameters, return_annotation=result)}:\n    """{summary}"""\n'


def stub(members, module):
    """Return the stub of a module. A member that is another module's is imported from there."""
    imports, definitions, aliases = set(), [], []
    for name, member in sorted(members.items()):
        is_kernel = module == "nkern.kernels" and member.__module__ == module
        if is_kernel:
            imports.add("from nkern.runtime.jit.fused import kernel")
            definitions.append("@kernel()\n" + definition(member, imports))
        elif not hasattr(member, "declaration"):
            imports.add(f"from {home(member)} import {member.__name__} as {name}")
        elif member.__module__ != module:
            imports.add(f"import {member.__module__}")
            aliases.append(f"{name} = {member.__module__}.{member.__name__}\n")
        elif member.__name__ != name:
            aliases.append(f"{name} = {member.__name__}\n")
        else:
            definitions.append(definition(member, imports))
    imports = {x for x in imports if f"{x} as {x.split()[-1]}" not in imports}
    return HEAD + "".join(f"{x}\n" for x in sorted(imports)) + "".join(definitions + aliases)


def package_stub():
    """Return `nkern/__init__.pyi`, which is written by hand but for the declared functions. `as` exports a name."""
    text = (ROOT / "nkern/__init__.pyi").read_text()
    imports = [x for x in ast.parse(text).body if isinstance(x, ast.ImportFrom)]
    names = [(x.module or "", alias.name) for x in imports if x.module != "api.functions" for alias in x.names]
    names += [("api.functions", name) for name in functions.__all__]
    lines = text.splitlines(keepends=True)
    lines[imports[0].lineno - 1 : imports[-1].end_lineno] = [f"from .{home} import {x} as {x}\n" for home, x in names]
    return "".join(lines)


def formatted(path, text):
    ruff = [sys.executable, "-m", "ruff"]
    for command in (["check", "--quiet", "--fix", "--select", "I"], ["format"]):
        command = [*ruff, *command, "--stdin-filename", path]
        text = subprocess.run(command, input=text, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    return text


def stubs():
    """Return each stub's text, by its path."""
    found = {
        "nkern/__init__.pyi": package_stub(),
        "nkern/api/functions.pyi": stub({name: getattr(functions, name) for name in functions.__all__}, "nkern"),
    }
    for module in (nk.nn, nk.linalg, nk.fft, nk.random, nk.kernels):
        members = {name: getattr(module, name) for name in module.__all__}
        found[f"{module.__name__.replace('.', '/')}.pyi"] = stub(members, module.__name__)
    return {path: formatted(path, text) for path, text in found.items()}


def write():
    """Bring the stubs up to date, and return whether any has changed."""
    stale = {path: text for path, text in stubs().items() if not is_current(path, text)}
    for path, text in stale.items():
        (ROOT / path).write_text(text)
    return bool(stale)


def is_current(path, text):
    return (ROOT / path).exists() and (ROOT / path).read_text() == text
