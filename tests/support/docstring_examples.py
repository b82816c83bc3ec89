"""Runs the examples in the public docstrings, on any number of ranks. They write files to the working folder."""

import doctest
import inspect
import sys

import numpy as np
import reference_page

import nkern as nk

# Only rank 0 prints what these show.
PRINTED_ONCE = {"nk.profile"}


class AnyOutput(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return True


def examples():
    """Return each public docstring that has an example, under the first name that has it."""
    docs = [(title, inspect.getdoc(module)) for title, module in reference_page.modules().items()]
    docs += [(entry.name, entry.doc) for entry in reference_page.all_entries()]
    names = {doc: name for name, doc in docs[::-1] if ">>>" in doc}
    return {name: doc for name, doc in docs if names.get(doc) == name}


def failures():
    count = 0
    for name, doc in examples().items():
        checker = AnyOutput() if name in PRINTED_ONCE and nk.rank() != 0 else None
        runner = doctest.DocTestRunner(checker, verbose=False, optionflags=doctest.ELLIPSIS)
        count += runner.run(doctest.DocTestParser().get_doctest(doc, {"nk": nk, "np": np}, name, None, None)).failed
    return count


if __name__ == "__main__":
    sys.exit(1 if failures() else 0)
