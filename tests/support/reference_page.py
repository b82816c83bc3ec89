"""Writes docs/reference.md from the docstrings, the stubs, and the list of public names."""

import functools
import importlib
import inspect
import os
import re
import sys
import textwrap

import stubs
from launch import ROOT

import nkern as nk
from nkern.api.custom import Op
from nkern.runtime.jit.fused import Fused
from nkern.runtime.jit.jitted import Jitted

PAGE, NAMES = ROOT / "docs/reference.md", ROOT / "tests/data/public_names.txt"
MODULES = ["", ".nn", ".optim", ".random", ".linalg", ".fft", ".kernels", ".comm", ".testing", ".infer"]
# What public functions return, and users do not name.
RETURNED = {"jit(f)": Jitted, "kernels.fuse(f)": Fused, "op(...)(f)": Op}
# Their constructors are not public.
MADE_BY_NKERN = {"Call", "Environment", "Fused", "Handle", "JobOp", "JobTensor", "Jitted", "Key", "MemoryTypes", "Op"}
MADE_BY_NKERN |= {"OpType", "Plan", "Record", "SBP", "Symbol", "Tensor", "TrainConfig", "__array_namespace_info__"}

HEAD = """# Reference

`python tests/support/reference_page.py` writes this page from the docstrings. `help()` shows the same, with types.
"""


def signature(x):
    """Without annotations, which Python's versions print differently."""
    if isinstance(x, type) and x.__name__ in MADE_BY_NKERN:
        return ""
    found = inspect.signature(x.__init__ if isinstance(x, type) else x)
    listed = [
        p.replace(annotation=p.empty, default=p.default if p.default is p.empty or is_plain(p.default) else ...)
        for p in found.parameters.values()
        if p.name != "self"
    ]
    text = str(found.replace(parameters=listed, return_annotation=found.empty))
    return re.sub(r"dtype\('(\w+)'\)", r"\1", text.replace("Ellipsis", "..."))


def is_plain(default):
    return len(repr(default)) < 40 and "<" not in repr(default)


def members(cls):
    """Give each public method and property that nkern defines, and each field."""
    for name in sorted({*dir(cls), *getattr(cls, "__dataclass_fields__", ())}):
        owner = next((x for x in cls.__mro__ if name in vars(x)), cls)
        if not name.startswith("_") and owner.__module__.startswith("nkern"):
            found = inspect.getattr_static(cls, name, None)
            is_method = inspect.isfunction(found) or isinstance(found, classmethod | staticmethod)
            if is_method or isinstance(found, property | functools.cached_property):
                yield name, getattr(cls, name) if is_method else found, is_method


def entries():
    """Give each module's public things: a name, a signature, a docstring, and whether it is a member."""
    modules = [importlib.import_module(f"nkern{suffix}") for suffix in MODULES]
    pairs = [(f"nk{s}.{name}", getattr(m, name)) for s, m in zip(MODULES, modules, strict=True) for name in m.__all__]
    # An alias refers to the first name that is the thing's own.
    homes = {id(x): name for name, x in pairs[::-1] if name.endswith(f".{getattr(x, '__name__', '')}")}

    def about(name, x):
        if not callable(x) or isinstance(x, nk.SBP):
            yield name, "", "", False
            return
        if (first := homes.get(id(x), name)) != name:
            yield name, "" if isinstance(x, type) else signature(x), f"The same as `{first}`.", False
            return
        is_error = isinstance(x, type) and issubclass(x, BaseException)
        bases = ", ".join(base.__name__ for base in x.__bases__) if is_error else ""
        text = f"({bases})" if is_error else signature(x)
        yield name, text, inspect.cleandoc(x.__doc__ or ""), False
        for member, found, is_method in members(x) if isinstance(x, type) and not is_error else ():
            yield f"{name}.{member}", signature(found) if is_method else "", inspect.getdoc(found) or "", True

    for suffix, module in zip(MODULES, modules, strict=True):
        things = {name: getattr(module, name) for name in sorted(module.__all__, key=lambda x: (x.lower(), x))}
        named = [(f"nk{suffix}.{name}", x) for name, x in things.items() if not inspect.ismodule(x)]
        yield f"nk{suffix}", module.__doc__, [entry for pair in named for entry in about(*pair)]
    yield "What they return", "", [entry for name, x in RETURNED.items() for entry in about(f"nk.{name}", x)]


def markdown(doc, indent):
    doc, is_shown, example = doc.partition("\n\n>>> ")
    if is_shown:
        return markdown(doc, indent) + textwrap.indent(f"\n\n```pycon\n>>> {example}\n```", indent)
    doc = re.sub(r"^(Args|Attributes):\n", "", doc, flags=re.MULTILINE)
    doc = re.sub(r"^    ([\w, ]+): ", lambda m: f"- `{m[1]}`: ", doc, flags=re.MULTILINE)
    return re.sub(r"\n(?=.)", "\n" + indent, re.sub(r"\n {4,}", "\n  ", doc))


def page():
    parts = [HEAD]
    for title, doc, found in entries():
        parts.append(f"\n## {title}\n\n" + (doc.partition("\n")[0] + "\n\n") * bool(doc))
        constants = [f"`{name}`" for name, text, doc, is_member in found if not (text or doc or is_member)]
        parts.append(f"Constants: {' '.join(constants)}\n\n" * bool(constants))
        for name, text, doc, is_member in found:
            if text or doc:
                indent, shown = "  " * is_member, name.rpartition(".")[2] if is_member else name
                parts.append(f"{indent}- **`{shown}{text}`** {markdown(doc, indent + '  ')}".rstrip() + "\n")
    return "".join(parts)


def names():
    return "".join(f"{name}{text}\n" for _, _, found in entries() for name, text, _, _ in found)


if __name__ == "__main__":
    # The stub of `nk` lists its names, so a new function is known only to the next process.
    if stubs.write():
        os.execv(sys.executable, [sys.executable, *sys.argv])
    PAGE.write_text(page())
    NAMES.write_text(names())
