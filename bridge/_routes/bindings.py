"""How one signature's arguments and results meet a recording's address table."""

import functools
import itertools
from collections.abc import Iterator

from jax.tree_util import PyTreeDef

from jaxbridge import _core
from jaxbridge._base import dtypes
from jaxbridge._base.backend import HOST, Backend, is_jax
from jaxbridge._base.leaf_types import Role
from jaxbridge._core import CALL_BLOCK, STREAM_BLOCK, Action, Buffer, InputKind, OutputKind
from jaxbridge._jax import devices
from jaxbridge._recording.errors import NotReplayableError
from jaxbridge._recording.recorder import Recorder
from jaxbridge._recording.template import Recording, Template
from jaxbridge._routes.dispatch import DispatchRoute
from jaxbridge._routes.host_staging import HostStager
from jaxbridge._routes.inputs import InputPolicy
from jaxbridge._routes.out import Destinations
from jaxbridge._runtime.allocators import align_up

GROUP_BYTES = 16 << 10
"""Small results share allocations of up to this size, which is what keeping one of them can keep alive."""
_LEAST_GROUPED = 8


def needs_launcher(dispatch: DispatchRoute) -> bool:
    """Whether any result leaves as a JAX array, which must lie in memory that XLA has allocated."""
    is_numeric = all(dtypes.is_numeric(out_type.dtype) for out_type in dispatch.program.out_types)
    return is_jax(dispatch.result_target.backend) or bool(dispatch.result_target.others) or not is_numeric


def allocator_backend_of(dispatch: DispatchRoute) -> Backend | None:
    """The library whose stream and allocator a replay uses; None if results go to the host.

    Raises if the call's arrays rule replay out, whatever the program is.
    """
    backend, location = dispatch.result_target.backend, dispatch.result_target.location
    for policy, form in zip(dispatch.policies, dispatch.program.in_formats, strict=True):
        is_converted = policy.action == Action.CONVERT and policy.argument.nbytes and not policy.is_uploaded
        if is_converted and (form.sharding is not None or not policy.may_copy):
            raise NotReplayableError(
                f"JAX must convert argument {policy.argument.path} ({policy.transfer(None).reason})"
            )
    if location == HOST:
        return None
    if location != dispatch.location:
        raise NotReplayableError(f"its results are wanted on {devices.location_name(location)}")
    for hook in ("current_stream", "allocate"):
        if getattr(backend, hook) is None:
            raise NotReplayableError(f"the {backend.name} backend has no {hook} hook")
    return backend


def travels_with_launch(policy: InputPolicy) -> bool:
    argument = policy.argument
    is_plain_scalar = argument.is_numpy_scalar and policy.layout_on(0).dtype == argument.dtype
    return argument.role is Role.SCALAR or is_plain_scalar


class Bindings:
    """Everything that the core needs to replay one signature on the caller's stream."""

    def __init__(
        self,
        dispatch: DispatchRoute,
        allocator_backend: Backend | None,
        recorder: Recorder,
        recording: Recording,
        destinations: Destinations,
    ) -> None:
        self._dispatch, self._allocator_backend, kept = dispatch, allocator_backend, dispatch.program.kept
        outs, donors = destinations.positions(len(recorder.results)), recording.donors
        self.template = template = Template(
            recording,
            scalars={number for number, index in enumerate(kept) if travels_with_launch(dispatch.policies[index])},
            outs={index for index, out in enumerate(outs) if out >= 0},
            has_storage=destinations.storage is not None,
        )
        self.alignments = {
            kept[n]: template.alignments[at] for n, at in enumerate(template.parameter_entries) if at >= 0
        }
        """For each argument that the program reads."""
        aliases = {number: index for index, number in donors.items()}
        inputs = {
            number: self._input(kept[number], entry, recorder.inputs[number], aliases.get(number, -1))
            for number, entry in enumerate(template.parameter_entries)
            if entry >= 0
        }
        fresh = {index: like for index, like in enumerate(recorder.results) if outs[index] < 0 and index not in donors}
        groups = list(
            _groups(dispatch.program.compiled.out_tree, fresh) if _core.can_group_results(allocator_backend) else ()
        )
        offsets = {index: offset for places, _ in groups for index, offset in places.items()}
        group_bytes = {min(places): nbytes for places, nbytes in groups}
        outputs = [
            _core.OutputBinding(
                OutputKind.TO_HOST if allocator_backend is None else OutputKind.ARRAY,
                entry=entry,
                layout=recorder.results[index],
                out=outs[index],
                donor=inputs[donors[index]] if index in donors else None,
                alignment=template.alignments[entry] if entry >= 0 else 1,
                offset=offsets.get(index, -1),
                group_bytes=group_bytes.get(index, 0),
            )
            for index, entry in enumerate(template.result_entries)
        ]
        arrays = {i: dispatch.policies[i] for i in self.alignments if not travels_with_launch(dispatch.policies[i])}
        self.uploaded = {index: policy for index, policy in arrays.items() if policy.is_uploaded}
        self._inputs, self._outputs, self._storage = list(inputs.values()), outputs, destinations.storage_position
        self._arrays = [*(policy.argument for policy in arrays.values()), *destinations.given]

    def install_in(self, route: _core.Replay) -> None:
        route.install(
            graph=self.template.for_core(),
            inputs=self._inputs,
            outputs=self._outputs,
            allocator_backend=self._allocator_backend,
            target=self._dispatch.result_target.backend,
            other_backends=self._other_backends(),
            stager=self._stager(self.template.recording.resources.functions.gpu),
            call_bytes=self.template.block_bytes[CALL_BLOCK],
            stream_bytes=self.template.block_bytes[STREAM_BLOCK],
            storage=self._storage,
        )

    def _input(self, index: int, entry: int, layout: Buffer, aliased_output: int) -> _core.InputBinding:
        policy = self._dispatch.policies[index]
        argument, alignment = policy.argument, self.alignments[index] or 1
        binding = functools.partial(
            _core.InputBinding,
            index=index,
            entry=entry,
            layout=layout,
            aliased_output=aliased_output,
            alignment=alignment,
        )
        if travels_with_launch(policy):
            return binding(InputKind.NUMBER if argument.role is Role.SCALAR else InputKind.BYTES)
        if argument.role is Role.JAX:
            return binding(InputKind.JAX_ARRAY, must_copy=policy.always_copies and policy.donated)
        return binding(
            InputKind.MEMORY,
            must_copy=policy.always_copies and not policy.is_uploaded,
            # A pool takes memory back in its own stream's order.
            may_alias=argument.backend is self._allocator_backend and not policy.is_uploaded,
        )

    def _other_backends(self) -> list[Backend]:
        libraries = [array.library for array in self._arrays if array.location not in (None, HOST)]
        return [backend for backend in dict.fromkeys(libraries) if backend is not self._allocator_backend]

    def _stager(self, gpu: _core.Gpu) -> HostStager | None:
        if self._allocator_backend is not None and not self.uploaded:
            return None
        return self._dispatch.stager_for(gpu, self.uploaded)


def _groups(tree: PyTreeDef, fresh: dict[int, Buffer]) -> Iterator[tuple[dict[int, int], int]]:
    """Shared allocations, which are several times quicker to make: where small results lie in each, and its size.

    Only the leaves of one top-level result share. A loss or a reward beside a state is often kept without it.
    """
    ends = itertools.accumulate((child.num_leaves for child in tree.children()), initial=0)
    for start, end in itertools.pairwise(ends):
        small = [index for index in range(start, end) if index in fresh and 0 < fresh[index].nbytes <= GROUP_BYTES // 4]
        groups: list[list[int]] = []
        room = 0
        for index in small if len(small) >= _LEAST_GROUPED else ():
            if align_up(fresh[index].nbytes) > room:
                groups.append([])
                room = GROUP_BYTES
            groups[-1].append(index)
            room -= align_up(fresh[index].nbytes)
        for group in groups:
            *offsets, nbytes = itertools.accumulate((align_up(fresh[index].nbytes) for index in group), initial=0)
            yield dict(zip(group, offsets, strict=True)), nbytes
