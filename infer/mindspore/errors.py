"""What can be wrong with a composite graph. Where MindSpore raises a built-in, the error is that one too."""

from nkern.infer.errors import ArgumentError

_QUOTED = 40


class GraphError(ArgumentError):
    """A graph cannot be estimated, or exceeds a limit."""


class NoEstimateError(GraphError):
    """The text is not JSON, or mixes targets. The public calls log this and return None."""


class MissingFieldError(GraphError, KeyError):
    """An object lacks a key."""


class FieldTypeError(GraphError, TypeError):
    """A field holds the wrong kind of value."""


class MissingEntryError(GraphError, IndexError):
    """A list is too short."""


class NoBlocksError(GraphError, ZeroDivisionError):
    """A graph has no blocks among which to share its bytes."""


def describe(value: object) -> str:
    """Return a few words, on one line, for any JSON value."""
    match value:
        case str():
            return repr(value if len(value) <= _QUOTED else f"{value[:_QUOTED]}...")
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case float():
            return repr(value)
        case int():
            return str(value) if abs(value) < 10**_QUOTED else "a very large integer"
        case list():
            return "a list"
    return "an object"
