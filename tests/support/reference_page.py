"""Writes docs/reference.md from the docstrings, the stubs, and the list of public names."""

import functools
import importlib
import inspect
import itertools
import os
import re
import sys
import textwrap
import typing
from typing import NamedTuple

import numpy as np
import stubs
from launch import ROOT

import nkern as nk
from nkern.api import data_dependent
from nkern.api.custom import Op
from nkern.api.inspection import FloatInfo
from nkern.comm import options
from nkern.infer.functions import decompositions, solvers, sorting
from nkern.infer.ir.op import Rule
from nkern.infer.layout.diagram import Layout
from nkern.infer.mindspore.estimate import OpsEstimate
from nkern.io.per_rank import PerRank
from nkern.runtime.jit.fused import Fused
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.methods.flags import Flags
from nkern.runtime.methods.subscripts import Flat
from nkern.tools import command

PAGE, NAMES = ROOT / "docs/reference.md", ROOT / "tests/data/public_names.txt"
MODULES = ["", ".nn", ".optim", ".random", ".linalg", ".fft", ".special", ".kernels", ".comm", ".testing", ".infer"]
# What public functions return, and users do not name.
RETURNED = {
    "jit(f)": Jitted,
    "kernels.fuse(f)": Fused,
    "op(...)(f)": Op,
    "asarray(...).flags": Flags,
    "asarray(...).flat": Flat,
    "asarray(...).layout": Layout,
    "finfo(...)": FloatInfo,
    "per_rank(...)": PerRank,
    "top_k(...)": sorting.TopKResult,
    "unique_all(...)": data_dependent.UniqueAllResult,
    "unique_counts(...)": data_dependent.UniqueCountsResult,
    "unique_inverse(...)": data_dependent.UniqueInverseResult,
    "linalg.eigh(...)": decompositions.EighResult,
    "linalg.qr(...)": decompositions.QRResult,
    "linalg.slogdet(...)": solvers.SlogdetResult,
    "linalg.svd(...)": decompositions.SVDResult,
    "infer.estimate_ops(...)": OpsEstimate,
    "infer.layout_rules(...)[i]": Rule,
}
# Their constructors are not public.
MADE_BY_NKERN = {"Call", "Environment", "Handle", "JobOp", "JobTensor", "Key", "MemoryTypes", "OpType", "Plan"}
MADE_BY_NKERN |= {"Record", "SBP", "Symbol", "Tensor", "TrainConfig", "__array_namespace_info__"}
MADE_BY_NKERN |= {cls.__name__ for cls in RETURNED.values()}
# These define errors that tracebacks name, and that users catch by a base class.
ERROR_MODULES = "comm.errors infer.errors infer.functions.solvers infer.mindspore.errors io.errors runtime.repeating"
ERROR_MODULES += " runtime.taped_traces"

# The headings of the large modules. A name goes under the one that lists the file, or else the folder, that defines it.
TOPICS = {
    "nk": {
        "Layouts and ranks": "layout relayout world agreeing stopping",
        "Tensors": "tensor_data",
        "Creating tensors": "creation filling local_shards",
        "Dtypes and constants": "inspection constants",
        "Elementwise functions": "arithmetic elementwise",
        "Reductions and statistics": "reductions nan_reductions averages quantiles histograms",
        "Shapes, joining and splitting": "shapes stacking tiling padding",
        "Indexing, sorting and searching": "indexing sorting data_dependent interpolation",
        "Matrix multiplication and diagonals": "products einsum diagonals",
        "Compiling, loops and custom ops": "jit control_flow custom",
        "Gradients and transforms": "gradients derivatives mapping batching",
        "Files": "io",
        "Profiling": "profiler calibration",
        "Errors and warnings": "errors",
    },
    "nk.infer": {
        "Building jobs": "builder",
        "Plans and the cost model": "passes profile cluster",
        "Specs, scopes and symbols": "layout ir errors",
        "MindSpore's estimate": "mindspore",
    },
}
OTHER_TOPIC = "Other functions"
# Members whose whole docstring matches one of these share a line.
FOLDED = {
    r"See `nk\.\w+`\.": "As the `nk` functions of the same names",
    r"As `Tensor\.\w+`\.": "As for `nk.Tensor`",
    r"Start `\w+`\.": "With the same arguments, returning a `Handle` at once",
}
# How each special method is written.
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
OPERATORS |= {"matmul": "@", "and": "&", "or": "|", "xor": "^", "invert": "~", "lshift": "<<", "rshift": ">>"}
OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "ne": "!=", "neg": "-x", "pos": "+x"}
OPERATORS |= {"getitem": "x[i]", "setitem": "x[i] = y", "contains": "y in x", "call": "x(...)", "enter": "with x"}
OPERATORS |= {name: f"{name}(x)" for name in ["abs", "round", "len", "iter", "bool", "int", "float", "complex"]}
OPERATORS |= {"divmod": "divmod(x, y)", "array": "np.asarray(x)", "dlpack": "np.from_dlpack(x)"}

HEAD = """# Reference

Every public name, by topic. `help()` shows the same text, with types. `python tests/support/reference_page.py` writes
this page from the docstrings.

The examples assume `import numpy as np` and `import nkern as nk`. The tests run them on one rank and on three.

A **rank** is one process of a job, and its part of a tensor is its **shard**. `placement=` says which ranks hold a
tensor. `sbp=` says how: **split** (`nk.S(axis)`), **broadcast** (`nk.B`) or as a **partial sum** (`nk.P`).
"""


class Entry(NamedTuple):
    """A public thing. `owner` is the class of a method or property."""

    name: str
    signature: str
    doc: str
    thing: object
    owner: type | None = None
    alias_of: str = ""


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


def is_error(x):
    return isinstance(x, type) and issubclass(x, BaseException)


def definer(cls, name):
    return next((x for x in cls.__mro__ if name in vars(x)), cls)


def members(cls):
    """Give each public method and property that nkern defines."""
    for name in dir(cls):
        if not name.startswith("_") and definer(cls, name).__module__.startswith("nkern"):
            found = inspect.getattr_static(cls, name, None)
            is_method = inspect.isfunction(found) or isinstance(found, classmethod | staticmethod)
            if is_method or isinstance(found, property | functools.cached_property):
                yield name, getattr(cls, name) if is_method else found, is_method


def fields(cls):
    """Return the public fields that a class declares, in order."""
    annotations = {name: x for base in cls.__mro__[::-1] for name, x in inspect.get_annotations(base).items()}
    return [name for name, x in annotations.items() if name[0] != "_" and typing.get_origin(x) is not typing.ClassVar]


@functools.cache
def modules():
    return {f"nk{suffix}": importlib.import_module(f"nkern{suffix}") for suffix in MODULES}


def exported(title):
    """Return a module's public things, by name. Those of `nk.special` are made on demand."""
    module = modules()[title]
    names = sorted(getattr(module, "__all__", ()), key=lambda x: (x.lower(), x))
    return {f"{title}.{name}": getattr(module, name) for name in names if not inspect.ismodule(getattr(module, name))}


@functools.cache
def homes():
    """An alias refers to the first name that is the thing's own."""
    pairs = [pair for title in modules() for pair in exported(title).items()]
    return {id(x): name for name, x in pairs[::-1] if name.endswith(f".{getattr(x, '__name__', '')}")}


def about(name, x):
    """Give the entry of a public thing, and then those of its members."""
    if not callable(x) or isinstance(x, nk.SBP):
        yield Entry(name, "", "", x)
    elif (first := homes().get(id(x), name)) != name:
        yield Entry(name, "" if isinstance(x, type) else signature(x), "", x, alias_of=first)
    elif is_error(x):
        yield Entry(name, f"({', '.join(base.__name__ for base in x.__bases__)})", inspect.cleandoc(x.__doc__), x)
    else:
        yield Entry(name, signature(x), inspect.cleandoc(x.__doc__ or ""), x)
        for member, found, is_method in members(x) if isinstance(x, type) else ():
            yield Entry(
                f"{name}.{member}", signature(found) if is_method else "", inspect.getdoc(found) or "", found, x
            )


def entries():
    """Return each section's entries, by its title."""
    things = {title: exported(title) for title in modules()}
    things["Returned objects"] = {f"nk.{name}": x for name, x in RETURNED.items()}
    return {title: [entry for pair in named.items() for entry in about(*pair)] for title, named in things.items()}


def topic(title, entry):
    x = entry.owner or entry.thing
    if isinstance(x, np.dtype) or not callable(x):
        path = "constants"
    else:
        path = (x.declaration.body if hasattr(x, "declaration") else x).__module__
    for part in path.split(".")[::-1]:
        for heading, parts in TOPICS[title].items():
            if part in parts.split():
                return heading
    return OTHER_TOPIC


def markdown(doc, indent):
    doc, has_example, example = doc.partition("\n\n>>> ")
    if has_example:
        return markdown(doc, indent) + textwrap.indent(f"\n\n```pycon\n>>> {example}\n```", indent)
    doc = re.sub(r"^(Args|Attributes):\n", "", doc, flags=re.MULTILINE)
    doc = re.sub(r"^    ([\w, ]+): ", lambda m: f"- `{m[1]}`: ", doc, flags=re.MULTILINE)
    return re.sub(r"\n(?=.)", "\n" + indent, re.sub(r"\n {4,}", "\n  ", doc))


def bullet(label, doc, indent=""):
    return f"{indent}- **`{label}`** {markdown(doc, indent + '  ')}".rstrip() + "\n"


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def shared_line(entry, first_owners):
    """Return the start of the line that a member shares with others like it, if it needs none of its own."""
    owner_name, _, member = entry.name.rpartition(".")
    for pattern, label in FOLDED.items():
        if re.fullmatch(pattern, entry.doc):
            return label
    base = definer(entry.owner, member)
    first = homes().get(id(base)) or first_owners.setdefault((base, member), owner_name)
    return None if first == owner_name else f"As for `{first}`"


def class_members(head, found, first_owners):
    """Return the bullets below a class: its fields that the docstring leaves out, its operators, and its members."""
    cls, described = head.thing, head.signature + head.doc.partition(">>> ")[0]
    inherited = fields(nk.infer.Symbol) if cls is not nk.infer.Symbol and issubclass(cls, nk.infer.Symbol) else []
    in_list = re.findall(r"\w+", head.signature + " ".join(re.findall(r"^    ([\w, ]+): ", described, re.MULTILINE)))
    ours = {name for base in cls.__mro__ if base.__module__.startswith("nkern") for name in vars(base)}
    lines = {
        "Fields": [name for name in fields(cls) if name not in in_list + inherited],
        "Operators": [text for name, text in OPERATORS.items() if f"__{name}__" in ours],
    }
    if "!=" in lines["Operators"]:
        lines["Operators"].insert(lines["Operators"].index("!="), "==")
    bullets = []
    for entry in found:
        member = entry.name.rpartition(".")[2]
        if label := shared_line(entry, first_owners):
            lines.setdefault(label, []).append(member)
        else:
            bullets.append(bullet(member + entry.signature, entry.doc, "  "))
    return "".join(bullets + [f"  - {label}: {listed(names)}.\n" for label, names in lines.items() if names])


def body(found, first_owners):
    """Return the text of some entries, with one line for the constants and one for the aliases."""
    bullets, constants, aliases = [], [], []
    for entry in found:
        if entry.alias_of:
            aliases.append(f"`{entry.name}` is `{entry.alias_of}`")
        elif not entry.owner and not entry.doc:
            constants.append(entry.name)
        elif not entry.owner:
            bullets.append(bullet(entry.name + entry.signature, entry.doc))
            if isinstance(entry.thing, type) and not is_error(entry.thing):
                bullets.append(class_members(entry, [x for x in found if x.owner is entry.thing], first_owners))
    paragraphs = ["".join(bullets).rstrip()]
    if constants:
        paragraphs.append(f"Constants: {listed(constants)}.")
    if aliases:
        paragraphs.append(f"Aliases: {'; '.join(aliases)}.")
    return "\n\n".join(paragraphs)


def other_errors():
    found = [x for name in ERROR_MODULES.split() for x in vars(importlib.import_module(f"nkern.{name}")).values()]
    found = {x.__name__: x for x in found if is_error(x) and issubclass(x, nk.Error) and id(x) not in homes()}
    described = [next(about(name, x)) for name, x in sorted(found.items()) if not name.startswith("_")]
    bullets = "".join(bullet(x.name + x.signature, x.doc) for x in described)
    return f"Tracebacks also name these, which are not exported. Catch them by a base class.\n\n{bullets}"


def collective_keywords():
    kinds = [options.Timing, options.Receiving, options.Options, options.RingOptions]
    texts = [markdown(inspect.cleandoc(kind.__doc__), "") for kind in kinds]
    return "\n\n".join(["These are the `**options` of a group's methods. Each list adds to the one before.", *texts])


def subcommands():
    """Return the parser of each subcommand of `nkern`, by name."""
    return next(action.choices for action in command._parser()._actions if action.dest == "command")


def command_line():
    lines = ["`python -m nkern` is the same command, and `nkern --version` prints the version.\n\n"]
    for name, parser in subcommands().items():
        lines.append(bullet(f"nkern {name}", parser.description))
        for action in parser._actions:
            if action.dest != "help":
                usage = " ".join([*action.option_strings, action.metavar or "|".join(action.choices)])
                lines.append(f"  - `{usage}`: {action.help % vars(action)}.\n")
    return "".join(lines)


def sample(found):
    """Return some of a topic's names for the table of contents: those that have examples, or else the first few."""
    own = [x for x in found if x.doc and not x.owner and "__" not in x.name]
    shown = [x for x in own if ">>>" in x.doc] or own[:4]
    return listed(x.name.rpartition(".")[2] for x in shown) + (" and more" if len(shown) < len(own) else "")


def sections():
    """Give each section's level, heading, summary for the table of contents, and text."""
    first_owners = {}
    for title, found in entries().items():
        doc = inspect.getdoc(modules()[title]) if title in modules() else "What some functions return."
        summary = re.split(r"(?<=\.)\s", doc)[0]
        if title not in TOPICS:
            yield 2, title, summary, f"{markdown(doc, '')}\n\n{body(found, first_owners)}"
        elif title == "nk":
            text = "`nk.__version__` is nkern's version, and `nk.__array_api_version__` that of the array API standard."
            yield 2, title, "Tensors, and NumPy's functions on them.", text
        else:
            yield 2, title, summary, markdown(doc, "")
        for heading in [*TOPICS[title], OTHER_TOPIC] if title in TOPICS else ():
            if chosen := [x for x in found if topic(title, x) == heading]:
                yield 3, heading, sample(chosen), body(chosen, first_owners)
        if title == "nk":
            yield 3, "Other errors", "Those that are caught by a base class", other_errors()
        if title == "nk.comm":
            yield 3, "Keywords of collectives", listed(fields(options.Timing)) + " and more", collective_keywords()
    yield 2, "The nkern command", listed(subcommands()), command_line()


def page():
    rows, parts = ["| Section | Holds |", "|---|---|"], []
    for level, heading, summary, text in sections():
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        link = f"[{heading}](#{anchor})"
        rows.append(f"| {f'**{link}**' if level == 2 else link} | {summary} |")
        parts.append(f"{'#' * level} {heading}\n\n{text.strip()}\n")
    return "\n".join([HEAD, *rows, "", *parts])


def all_entries():
    return list(itertools.chain.from_iterable(entries().values()))


def names():
    return "".join(f"{x.name}{x.signature}\n" for x in all_entries())


if __name__ == "__main__":
    # The stub of `nk` lists its names, so a new function is known only to the next process.
    if stubs.write():
        os.execv(sys.executable, [sys.executable, *sys.argv])
    PAGE.write_text(page())
    NAMES.write_text(names())
