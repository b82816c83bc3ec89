"""Reads the versioned JSON that nkern writes."""

import json
from typing import Any

from nkern.infer.errors import ArgumentTypeError, FormatError

MAX_BYTES = 2**30


def read_json(text: str | bytes, form: str) -> dict[str, Any]:
    """Return the object in `text`, whose "format" must be `form`, such as "nkern-job/1"."""
    name = form.partition("/")[0]
    if not isinstance(text, str | bytes):
        raise ArgumentTypeError(f"a {type(text).__name__} is not JSON text.", "Pass a file's contents.")
    if len(text) > MAX_BYTES:
        raise FormatError(f"the text has {len(text)} bytes, and the limit is {MAX_BYTES}.")
    try:
        stored = json.loads(text.removeprefix("\N{BYTE ORDER MARK}") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"this is not JSON: {error}") from None
    found = stored.get("format") if isinstance(stored, dict) else None
    if found != form:
        fix = "A later nkern may have written it." if str(found).startswith(name) else ""
        raise FormatError(f"the format is {found!r:.60}, not {form!r}.", fix)
    return dict(stored)
