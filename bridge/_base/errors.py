"""Each error is both a BridgeError and the built-in exception that fits it."""

from collections.abc import Iterator
from contextlib import contextmanager

INSTALL_CUDA = "install jaxbridge's `cuda13` extra (`cuda12` for CUDA 12)"
UNRESOLVED = "its library gives only a copy, as its memory does not hold its values in a form that can be shared"


class BridgeError(Exception):
    """Every error that jaxbridge raises is an instance of this class."""


class BridgeTypeError(BridgeError, TypeError):
    """A value has a type, dtype or shape that cannot be used."""


class BridgeValueError(BridgeError, ValueError):
    """An option or a placement makes no sense."""


class BridgeOverflowError(BridgeError, OverflowError):
    """A Python integer is too wide for the call."""


class BridgeBufferError(BridgeError, BufferError, ValueError):
    """Memory cannot be shared. DLPack calls this a BufferError, the Array API a ValueError."""


class BridgeImportError(BridgeError, ImportError):
    """A library is missing or broken."""


class BridgeRuntimeError(BridgeError, RuntimeError):
    """The state of the process or the driver rules the call out."""


class BridgeCaptureError(BridgeRuntimeError):
    """The work cannot join the CUDA graph that a stream is capturing. Nothing has been enqueued."""


class BridgeDriverError(BridgeRuntimeError):
    """A CUDA call has failed, perhaps because of a kernel launched before it."""


class BridgeMemoryError(BridgeRuntimeError, MemoryError):
    """An allocation has failed."""


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Prefix errors from code that knows the cause but not which argument it is looking at."""
    try:
        yield
    except BridgeError as error:
        raise type(error)(f"{subject}: {error}") from error.__cause__


def quoted(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def type_name(cls: type) -> str:
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"
