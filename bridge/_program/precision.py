"""How wide a call computes, so that no input is narrowed unasked."""

import enum
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax

from jaxbridge._base import dtypes
from jaxbridge._base.errors import BridgeTypeError
from jaxbridge._base.leaf_types import Role
from jaxbridge._jax import constants, internals, patches
from jaxbridge._jax.internals import overrides
from jaxbridge._program.arguments import Argument


class Precision(enum.Enum):
    NARROW = "32-bit"
    TRUNCATED = "32-bit (x64=False)"
    WIDE_INTEGERS = "32-bit with 64-bit integers"
    WIDE = "64-bit"

    @property
    def is_narrow(self) -> bool:
        return self in (Precision.NARROW, Precision.TRUNCATED)

    def scope(self) -> AbstractContextManager[object]:
        """Set JAX's precision for compiling a program and for passing it numbers, which only x64 makes 64-bit."""
        if overrides.current_mode() is not None:
            return self._scope_within_trace()
        return (
            internals.wide_integers()() if self is Precision.WIDE_INTEGERS else jax.enable_x64(self is Precision.WIDE)
        )

    @contextmanager
    def _scope_within_trace(self) -> Iterator[None]:
        with overrides.marked(None), self.scope():
            yield

    @contextmanager
    def tracing(self, version: object = None) -> Iterator[None]:
        """Set JAX's precision while the function is traced. A new `version` forces a new trace."""
        mode = overrides.Mode(self is Precision.WIDE_INTEGERS, self is Precision.TRUNCATED, version)
        patches.install_for(mode)
        with jax.enable_x64(self is Precision.WIDE), overrides.marked(mode), constants.copying():
            yield

    def dtype_for(self, dtype: Any) -> Any:
        return dtypes.narrowed(dtype) if self.is_narrow else dtype


def choose(
    arguments: Sequence[Argument],
    x64: bool | None,
    expected_types: Sequence[jax.core.ShapedArray | jax.stages.ArgInfo] | None,
    leaves: Sequence[object],
) -> Precision:
    """Choose a call's precision. `expected_types` are the inputs that a Compiled or an Exported was made for."""
    if x64 is not None:
        return Precision.WIDE if x64 else Precision.TRUNCATED
    wide = [a.dtype for a in arguments if a.dtype is not None and dtypes.is_wide(a.dtype)]
    is_wide = jax.config.jax_enable_x64 or any(dtype.kind in "fc" for dtype in wide)
    if all(a.role is Role.SCALAR for a in arguments):
        is_wide = is_wide or any(isinstance(leaf, float | complex) for leaf in leaves)
    if expected_types is not None:
        # Python numbers take their width from the setting, so it must be the one they were compiled under.
        pairs = zip(arguments, expected_types, strict=False)
        numbers = [t.dtype for a, t in pairs if a.role is Role.SCALAR and t.dtype != bool]
        is_wide = any(map(dtypes.is_wide, numbers)) if numbers else is_wide
    if is_wide:
        return Precision.WIDE
    return Precision.WIDE_INTEGERS if wide or constants.has_wide_integers() else Precision.NARROW


def refusal(function: str, arguments: Sequence[Argument], cause: str) -> BridgeTypeError:
    """Return the error for a function whose integers cannot be exact beside 32-bit floats."""
    wide = [f"{a.path} is {a.dtype}" for a in arguments if dtypes.is_wide_integer(a.dtype)]
    subject = f"argument {', '.join(wide[:4])}, and the function" if wide else "the function"
    return BridgeTypeError(
        f"{function}: {subject} cannot keep its integers exact beside 32-bit floats: {cause.rstrip('.')}. Wrap it with "
        "x64=False to cut integers to 32 bits as jax.jit does, or with x64=True to compute everything in 64 bits."
    )
