"""A plan's `out` and `temp_storage`: checking them, and filling `out` where a route cannot write to it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxbridge import _core
from jaxbridge._arrays import copyto
from jaxbridge._base import dtypes
from jaxbridge._base.backend import HOST
from jaxbridge._base.errors import BridgeValueError
from jaxbridge._base.leaf_types import Role, is_foreign
from jaxbridge._core import Buffer
from jaxbridge._jax import devices
from jaxbridge._program import trees
from jaxbridge._program.arguments import Argument, Call, read_array, read_foreign, read_leaf
from jaxbridge._program.placement import Target
from jaxbridge._replay.destinations import examine
from jaxbridge._routes import outputs
from jaxbridge._transfer import conversion, create
from jaxbridge._transfer.copying import BufferRef

# To download a result by itself takes about as long as to copy this much on the host.
_BYTES_PER_DOWNLOAD = 1 << 20


@dataclass(frozen=True)
class Destinations:
    """Among a call's leaves, `count` arguments come first, then the storage, then each of `outs` that is given."""

    count: int
    storage: Argument | None = None
    outs: tuple[Argument | None, ...] = ()

    @property
    def given(self) -> list[Argument]:
        return [array for array in (self.storage, *self.outs) if array is not None]

    @property
    def storage_position(self) -> int:
        return -1 if self.storage is None else self.count

    def positions(self, results: int) -> list[int]:
        """Of each result's `out`, or -1."""
        position = itertools.count(self.count + (self.storage is not None))
        return [-1 if out is None else next(position) for out in self.outs or [None] * results]

    @property
    def pay_for_own_downloads(self) -> bool:
        """Whether a GPU's results should come straight into `outs`, and not by way of new arrays."""
        nbytes = sum(out.nbytes for out in self.outs if out is not None and out.location == HOST)
        return nbytes >= max(len(self.outs), 1) * _BYTES_PER_DOWNLOAD

    def without_outs(self) -> "Destinations":
        return replace(self, outs=())

    def check_device(self, here: int | None, results: Sequence[int]) -> None:
        """`here` is where the plan runs, and `results` where it would put them, if not in JAX."""
        for array in self.given:
            allowed = [here] if array is self.storage else [here, *results]
            if array.location not in allowed or (array.is_staged and array is self.storage):
                wanted = " or ".join(devices.location_name(at) for at in dict.fromkeys(allowed) if at is not None)
                raise BridgeValueError(
                    f"{array.subject}: it is on {devices.location_name(array.location or 0)}. "
                    f"Pass an array on {wanted or 'the one device where the plan runs'}."
                )


def examine_destinations(
    function: str,
    call: Call,
    extras: Sequence[object],
    paths: Sequence[str],
    types: Sequence[jax.core.ShapedArray | jax.ShapeDtypeStruct],
    storage_bytes: int,
) -> Destinations:
    """Raises unless they can be written. `extras` is the storage and then each `out`; any may be None."""

    def read(extra: object, path: str, subject: str) -> tuple[Argument, Buffer]:
        memory = copyto.read_destination(extra).buffer
        return read_leaf(extra, path, subject), memory

    pairs = zip(call.arguments, call.leaves, strict=True)
    arguments = ((argument, read_foreign(leaf).buffer) for argument, leaf in pairs if argument.role is Role.FOREIGN)
    storage, *outs = examine(function, extras, paths, types, storage_bytes, read, arguments)
    return Destinations(len(call.arguments), storage, tuple(outs))


def _is_float0(array: object) -> bool:
    return isinstance(array, np.ndarray) and not dtypes.is_numeric(array.dtype)


class Filling(_core.Route):
    """Gives `inner` the first `count` leaves, and copies its results into the `outs` of `destinations`.

    If `inner` leaves them in JAX for that, `target` is where those without an `out` go.
    """

    def __init__(
        self, inner: _core.Route, count: int, destinations: Destinations, name: str = "", target: Target | None = None
    ) -> None:
        self._inner, self._count, self._destinations = inner, count, destinations
        self._name, self._target = name, target
        self.stand_before(inner)

    def retries(self, error: Exception, is_first: bool) -> bool:
        # An `out` that has been filled may be an input.
        return bool(self._inner.retries(error, is_first and not self._destinations.outs))

    def run(self, leaves: list[object], buffers: list[Any]) -> object:
        result = self._inner.call(leaves[: self._count], buffers[: self._count])
        if not self._destinations.outs:
            return result
        contents, results = trees.result_spec(result)
        pairs = zip(self._destinations.outs, self._destinations.positions(len(results)), strict=True)
        outs = {
            index: (BufferRef(buffers[at], out.library), leaves[at]) for index, (out, at) in enumerate(pairs) if out
        }
        # A result in a donated array's memory may lie under another result's destination.
        sources = [read_foreign(array) if is_foreign(array) and not _is_float0(array) else None for array in results]
        memories = [source and source.buffer for source in sources] + [place.buffer for place, _ in outs.values()]
        for index in _core.overlapping(memories) or ():
            if index < len(sources) and (source := sources[index]) is not None:
                results[index] = create.duplicate("compute", source, source.backend, source.buffer.device)
        for index, (place, array) in outs.items():
            if place.buffer.size:
                conversion.fill(place, results[index], read_array(results[index]), 0)
            results[index] = array
        for index, result in enumerate(results):
            if self._target and index not in outs and not outputs.stays_in_jax(result, self._target.of(index)):
                results[index] = outputs.hand_over(self._name, self._target.of(index), result)
        return contents.fill(results)
