"""This route takes the calls that JAX must see for itself: its debugging modes, and mutable references.

The function may keep or return its inputs here, so arrays are copied both ways.
"""

import re
from collections.abc import Sequence

import jax
import numpy as np

from jaxbridge import _core
from jaxbridge._base import dtypes
from jaxbridge._base.backend import is_jax
from jaxbridge._base.leaf_types import Role
from jaxbridge._core import Action
from jaxbridge._jax import failures, integers, internals, jax_ops, pending
from jaxbridge._program import gradients, precision, trees
from jaxbridge._program.arguments import Argument, CallStructure
from jaxbridge._program.options import Options
from jaxbridge._program.placement import Placement, Target, choose_target, targets_by_prefix
from jaxbridge._program.precision import Precision
from jaxbridge._program.source import Source
from jaxbridge._routes import outputs
from jaxbridge._routes.inputs import InputPolicy, fetcher
from jaxbridge._transfer.conversion import Transfer

_HOST_VALUES = int, float, complex, np.ndarray, np.generic
_MISPLACED = re.compile("incompatible devices|does not match the sharding")


def eager_reason(arguments: Sequence[Argument], *, is_compiled: bool) -> str | None:
    for config in ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs"):
        if not is_compiled and getattr(jax.config, config):
            return f"{config} is set"
    for argument in arguments:
        if argument.role is Role.REFERENCE:
            return f"{argument.path} is a mutable reference"
        if (
            argument.dtype is not None
            and dtypes.is_packed(argument.dtype)
            and not internals.compiled_takes_packed_dtypes()
        ):
            return f"this JAX cannot compile ahead of time for {argument.dtype}"
    return None


class EagerRoute(_core.Route):
    def __init__(
        self,
        source: Source,
        structure: CallStructure,
        arguments: Sequence[Argument],
        placement: Placement,
        precision: Precision,
        options: Options,
        reason: str,
        target: Target | None = None,
        outs: Sequence[Argument | None] = (),
    ) -> None:
        self.arguments, self.precision, self.devices = arguments, precision, {placement.device}
        self.reason = f"{reason}; arrays are copied to JAX and back"
        self.result_target = target or choose_target(arguments, options.library, placement.device)
        self._source, self._structure, self._device = source, structure, placement.device
        self._options, self._outs = options, outs
        here = jax.sharding.make_single_device_sharding(placement.device)
        self._policies = [
            InputPolicy(a, a.sharding if _stays_sharded(a, options) else here, None, precision, options.copy, False)
            for a in arguments
        ]
        self.fetch = fetcher(self._policies)
        self._places_itself = jax.sharding.get_abstract_mesh().size > 1 or any(
            _stays_sharded(argument, options) for argument in arguments
        )

    def retries(self, error: Exception, is_first: bool) -> bool:
        # The function may have changed a reference already.
        return failures.should_retry(self._source.name, error, False)

    def transfers(self, leaves: Sequence[object], buffers: Sequence[_core.Buffer | None]) -> list[Transfer]:
        return [policy.transfer(buffer) for policy, buffer in zip(self._policies, buffers, strict=True)]

    def run(self, leaves: list[object], buffers: list[_core.Buffer | None]) -> object:
        inputs = [
            policy.convert(leaf, buffer) if policy.action == Action.CONVERT else leaf
            for policy, leaf, buffer in zip(self._policies, leaves, buffers, strict=True)
        ]
        try:
            return self._run(inputs)
        except integers.InexactError as error:
            raise precision.refusal(self._source.name, self.arguments, str(error)) from error

    def _run(self, inputs: list[object]) -> object:
        source, precision = self._source, self.precision
        if precision is Precision.WIDE_INTEGERS and not jax.config.jax_disable_jit:
            with precision.scope():
                inputs = [jax.numpy.asarray(x) if isinstance(x, int) else x for x in inputs]
        scope = precision.scope() if source.compiled else precision.tracing()
        with scope, jax.default_device(self._device):
            try:
                result = self._call(inputs)
            except ValueError as error:
                # A jitted function says that it places itself before it runs anything.
                if self._places_itself or jax.config.jax_disable_jit or not _MISPLACED.search(str(error)):
                    raise
                self._places_itself = True
                result = self._call(inputs)
            if self._options.has_prefix or not is_jax(self.result_target.backend):
                result = self._handed_over(result)
        pending.watch(source.name, jax.tree.leaves(result))
        return result

    def _call(self, inputs: list[object]) -> object:
        if self._places_itself:
            # Only an array that comes from the host is committed to no device.
            pairs = zip(self.arguments, inputs, strict=True)
            inputs = [jax.device_put(np.asarray(x)) if a.role is Role.FOREIGN else x for a, x in pairs]
        # With jit disabled nothing is flattened, so nothing would unflatten a FlatTree.
        args, kwargs = self._structure.fill(inputs, for_jit=not jax.config.jax_disable_jit)
        if jax.config.jax_disable_jit:
            return self._source.call_unjitted(args, kwargs)
        with gradients.enabled():
            return (self._source.jitted or self._source.compiled)(*args, **kwargs)

    def _handed_over(self, result: object) -> object:
        name, target = self._source.name, self.result_target
        contents, leaves = trees.tree_spec(result, self._source.is_static)
        leaves = [jax.numpy.asarray(x) if isinstance(x, _HOST_VALUES) else x for x in leaves]
        if self._options.has_prefix:
            to, result = self._options.to, contents.fill(leaves)
            target = targets_by_prefix(name, self.arguments, to, self._device, result, target, self._outs)
        outputs.check_types(name, leaves, target)
        for index, leaf in enumerate(leaves):
            if not outputs.stays_in_jax(leaf, target.of(index)):
                leaves[index] = outputs.hand_over(name, target.of(index), jax_ops.copy(leaf, leaf.dtype))
        return contents.fill(leaves)


def _stays_sharded(argument: Argument, options: Options) -> bool:
    return argument.role is Role.JAX and options.device is None and len(argument.sharding.device_set) > 1
