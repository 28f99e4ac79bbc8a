"""Tracing and lowering one signature, at its precision and on its device."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.stages import Lowered, Traced

from jaxbridge import _core
from jaxbridge._base import dtypes
from jaxbridge._base.errors import BridgeError, BridgeTypeError, quoted
from jaxbridge._base.leaf_types import Role
from jaxbridge._jax import constants, devices, internals
from jaxbridge._jax.devices import Device
from jaxbridge._program import gradients, small_linalg, trees
from jaxbridge._program.arguments import Argument, Call
from jaxbridge._program.precision import Precision, refusal
from jaxbridge._program.source import Source

Lowering = Callable[[Traced], Lowered] | None


def specs_of(call: Call, device: Device, forced: bool, precision: Precision) -> list[object]:
    pairs = zip(call.arguments, call.leaves, strict=True)
    return [spec_of(argument, leaf, device, forced, precision) for argument, leaf in pairs]


def spec_of(argument: Argument, leaf: object, device: Device, forced: bool, precision: Precision) -> Any:
    if argument.role is Role.SCALAR:
        # Any value would do, and this one cannot overflow.
        return type(leaf)() if type(leaf) in (bool, int, float, complex) else leaf
    # Uncommitted inputs leave the function free to place itself, as with in_shardings or a mesh.
    sharding = None if device == devices.default_device() else jax.sharding.make_single_device_sharding(device)
    own = argument.sharding
    if not forced and own is not None and (isinstance(own, jax.NamedSharding) or len(own.device_set) > 1):
        sharding = own
    dtype = precision.dtype_for(argument.dtype)
    return jax.ShapeDtypeStruct(argument.shape, dtype, sharding=sharding, weak_type=argument.is_weak)


def lower(
    source: Source,
    call: Call,
    specs: Sequence[object],
    device: Device,
    precision: Precision,
    version: object = None,
    lowering: Lowering = None,
) -> tuple[Traced, Lowered, Precision]:
    """Trace and lower the function. JAX remembers a trace for each `version`."""
    if precision is Precision.WIDE_INTEGERS:
        with precision.scope():
            specs = [_spec_of_number(spec) if isinstance(spec, int) else spec for spec in specs]
    try:
        with precision.tracing(version), on_device(device), gradients.enabled():
            traced, lowered = _trace_and_lower(source, call, specs, device, lowering)
    except constants.InexactError as error:
        raise refusal(source.name, call.arguments, str(error)) from error
    except Exception as error:
        _raise_for_ragged_list(source, call, error)
        _raise_for_equinox_flag(source, call, error)
        if precision is Precision.WIDE_INTEGERS and _works_in_32_bits(source, call, specs, device, error):
            raise refusal(source.name, call.arguments, quoted(error)) from error
        if precision is Precision.WIDE:
            _raise_for_wide_floats(source, call, specs, device, error)
        raise
    return traced, lowered, precision


def _spec_of_number(number: int) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(number)
    return jax.ShapeDtypeStruct((), aval.dtype, weak_type=aval.weak_type)


def _raise_for_wide_floats(
    source: Source, call: Call, specs: Sequence[object], device: Device, error: Exception
) -> None:
    wide = [
        f"{a.path} is {a.dtype}" for a in call.arguments if a.dtype and dtypes.is_wide(a.dtype) and a.dtype.kind in "fc"
    ]
    if all(argument.role is Role.SCALAR for argument in call.arguments):
        pairs = zip(call.arguments, specs, strict=True)
        wide = [f"{a.path} is a Python {type(spec).__name__}" for a, spec in pairs if isinstance(spec, float | complex)]
    if wide and _works_in_32_bits(source, call, specs, device, error):
        raise BridgeTypeError(
            f"{source.name}: argument {', '.join(wide[:4])}, so the function was traced with x64 on, where it fails. "
            f"Pass 32-bit values, or wrap it with x64=False to narrow them as jax.jit does. {quoted(error)}"
        ) from error


def _works_in_32_bits(source: Source, call: Call, specs: Sequence[object], device: Device, error: Exception) -> bool:
    if isinstance(error, BridgeError):
        return False
    narrow = Precision.TRUNCATED
    specs = [s.update(dtype=narrow.dtype_for(s.dtype)) if isinstance(s, jax.ShapeDtypeStruct) else s for s in specs]
    try:
        with narrow.tracing(), on_device(device), gradients.enabled():
            _trace_and_lower(source, call, specs, device)
    except Exception:
        return False
    return True


def _trace_and_lower(
    source: Source, call: Call, specs: Sequence[Any], device: Device, lowering: Lowering = None
) -> tuple[Traced, Lowered]:
    args, kwargs = call.structure.fill(specs, for_jit=True)
    traced = source.jitted.trace(*args, **kwargs)
    try:
        # JAX's rules for lowering the float64 that `rounding` leaves in a program need x64.
        with trees.keep_flat(), jax.enable_x64(jax.config.jax_enable_x64 or constants.has_wide_integers()):
            return traced, lowering(traced) if lowering else small_linalg.lower(traced, source.is_part)
    except ValueError:
        here = jax.sharding.make_single_device_sharding(device)
        is_committed = [getattr(spec, "sharding", None) == here for spec in specs]
        if not any(is_committed):
            raise
    # A function that places itself, or has a sharded argument, takes no input that is committed to one device.
    loose = [spec.update(sharding=None) if held else spec for spec, held in zip(specs, is_committed, strict=True)]
    return _trace_and_lower(source, call, loose, device, lowering)


@contextmanager
def on_device(device: Device) -> Iterator[None]:
    """Make `device` the default, changing no setting needlessly, so that it has one trace however it was chosen."""
    has_own_client = device.platform == "cpu" and _core.in_callback()
    with (
        jax.default_device(jax.config.jax_default_device if device == devices.default_device() else device),
        internals.embedded_constants() if has_own_client else nullcontext(),
    ):
        yield


def _raise_for_ragged_list(source: Source, call: Call, error: Exception) -> None:
    """Blame a ragged list, which is a valid pytree, where the function took it for an array."""
    if not isinstance(error, TypeError | ValueError | AttributeError):
        return
    for name, tree in call.named_trees:
        for keys, node in jax.tree.flatten_with_path(tree, is_leaf=_is_ragged)[0]:
            if _is_ragged(node):
                raise BridgeTypeError(
                    f"{source.name}: argument {name}{jax.tree_util.keystr(keys)}: a ragged list is not an array, "
                    f"and tracing failed ({error}). Pad its rows to one length and pass an array."
                ) from error


def _raise_for_equinox_flag(source: Source, call: Call, error: Exception) -> None:
    """Blame the flags and sizes that Equinox's modules keep as leaves, which jax.jit traces."""
    if not isinstance(error, jax.errors.JAXTypeError) or source.is_static is not None or "equinox" not in sys.modules:
        return

    def is_module(node: object) -> bool:
        return isinstance(node, sys.modules["equinox"].Module)

    for name, tree in call.named_trees:
        modules = filter(is_module, jax.tree.leaves(tree, is_leaf=is_module))
        if any(isinstance(leaf, int | float) for module in modules for leaf in jax.tree.leaves(module)):
            error.args = (
                f"{source.name}: argument {name} is an Equinox model whose Python flags and numbers are traced. "
                f"To hold them static, wrap eqx.filter_jit of the function. {error}",
            )
            return


def _is_ragged(node: object) -> bool:
    if not isinstance(node, list) or not all(isinstance(x, int | float | complex) for x in jax.tree.leaves(node)):
        return False
    try:
        np.shape(node)
    except ValueError:
        return True
    return False
