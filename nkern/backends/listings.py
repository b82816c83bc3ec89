"""A plan's kernels as text: their row programs, or the code that a target makes of them."""

from collections.abc import Iterator, Sequence

from nkern.backends.cuda import driver
from nkern.infer.errors import ArgumentError
from nkern.infer.passes.steps import Kernel

FORMS = {"program": "#", "llvm": ";", "assembly": "#", "ptx": "//"}


def listing(kernels: Sequence[tuple[Kernel, bool]], form: str) -> str:
    """Return the text of each kernel under a comment. With each comes whether the CPU has code of ours for it."""
    parts = []
    for number, (kernel, is_native) in enumerate(kernels):
        if form != "program" and (kernel.device == "cuda") != (form == "ptx"):
            if not any((x.device == "cuda") == (form == "ptx") for x, _ in kernels):
                raise ArgumentError(f"these kernels run on {kernel.device!r}, so they have no {form}.")
            texts = []
        elif form == "program":
            texts = ["\n".join(_program(kernel))] * bool(kernel.program)
        else:
            texts = list(_ptx(kernel) if form == "ptx" else _machine(kernel, form) if is_native else ())
        # A user's file name must not end the comment.
        about = f"kernel {number}, {kernel.kind}: {', '.join(kernel.ops)}, at {kernel.line}"
        about += "" if texts else ". It has none."
        parts += [f"{FORMS[form]} {about.encode('unicode_escape').decode()}", *texts]
    return "\n".join(parts)


def _program(kernel: Kernel) -> Iterator[str]:
    for at, line in enumerate(kernel.program):
        arguments = [f"v{argument}" for argument in line.arguments]
        if line.operand is not None:
            view = kernel.views[line.operand]
            is_constant = view.buffer.data is not None
            arguments.append(str(view.buffer.data) if is_constant else f"{view.buffer.kind} strides={view.strides}")
        yield f"v{at}: {line.dtype} = {line.op}({', '.join(arguments)})"


def _machine(kernel: Kernel, form: str) -> Iterator[str]:
    from nkern.backends.cpu.compiler import assembly
    from nkern.backends.cpu.launch import prepare
    from nkern.backends.cpu.target import host_target

    target = host_target()
    for description in dict.fromkeys(x for launch in prepare(kernel, target, 1) for x in launch.descriptions):
        module = description.emit(target)
        yield str(module) if form == "llvm" else assembly(module, target)


def _ptx(kernel: Kernel) -> Iterator[str]:
    from nkern.backends.cuda.bodies import Code, Scatter
    from nkern.backends.cuda.launch import choose
    from nkern.backends.cuda.loader import compiled
    from nkern.backends.cuda.rewriting import Product, rewritten

    driver.check_compilers()
    architecture = driver.architecture(driver.activate()) if driver.device_count() else driver.OLDEST
    for part in rewritten(kernel) if kernel.call is None else ():
        if isinstance(part, Product):
            yield "// A product, by cuBLAS."
        elif part.kind == "scatter_add":
            yield compiled(Code((Scatter(part.views[1].dtype),)), architecture).ptx
        else:
            yield compiled(choose([part], True, architecture)[0], architecture).ptx
