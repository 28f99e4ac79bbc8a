"""Replay with JAX arrays as results: XLA allocates them, and runs one FFI call that launches the graph.

The launcher only reads its arguments, so a call that raises the flag can always be made again by dispatch.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxbridge import _core
from jaxbridge._base import dtypes
from jaxbridge._base.errors import quoted
from jaxbridge._core import CALL_BLOCK, STREAM_BLOCK, Buffer
from jaxbridge._cuda import gpus
from jaxbridge._jax import command_buffers, devices, internals
from jaxbridge._program.compilation import Program, with_x64
from jaxbridge._recording.errors import NotReplayableError
from jaxbridge._recording.private_stream import PrivateStream
from jaxbridge._recording.recorder import Recorder
from jaxbridge._recording.template import Recording, Template
from jaxbridge._runtime import allocators, ffi_targets, jax_ops

_launch_p = Primitive("jaxbridge_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *operands, site, types: types)
mlir.register_lowering(
    _launch_p,
    lambda context, *operands, site, types: jax.ffi.ffi_lowering(ffi_targets.LAUNCH)(
        context, *operands, site=np.int64(site)
    ),
)


class LaunchSite(_core.Site):
    """The launcher's executable owns it where Python's collector cannot see, so it must not refer to that.

    Its last two results are the call's block of scratch, and a word whose address names the launch.
    """

    def __init__(self, template: Template, inputs: list[Buffer], results: list[Buffer], gpu: _core.Gpu) -> None:
        self._template, self._graph, self._gpu, self._inputs = template, template.for_core(), gpu, inputs
        sizes = template.block_bytes[CALL_BLOCK] + _core.FULL_ALIGNMENT, 4
        self.outputs = [
            *results,
            *(allocators.contiguous_buffer(1, (size,), allocators.BYTE, gpu.ordinal, None) for size in sizes),
        ]
        self._block = allocators.in_xla_pool(template.block_bytes[STREAM_BLOCK], gpu)
        self.outcomes: dict[int, bool] = {}
        self.number = ffi_targets.number_site(self, ffi_targets.LAUNCH)

    # The compiled core calls the rest.

    def open(self, device: int, stream: int) -> _core.LaunchRunner:
        return _core.LaunchRunner(
            graph=self._graph,
            gpu=self._gpu,
            stream=_core.Stream(stream),
            inputs=self._inputs,
            outputs=self.outputs,
            entries=[*self._template.parameter_entries, *self._template.result_entries, CALL_BLOCK, -1],
            block=self._block,
            outcomes=self.outcomes,
        )

    @staticmethod
    def describe_failure(error: BaseException) -> str:
        return f"launching its recording failed ({quoted(error)})"


class Launcher:
    """Stands in for a program's `call`. `compare` is given an address table until the recording has been compared.

    It and `note_exit` may raise NeedsDispatch, which a raised flag does in any case.
    """

    def __init__(
        self,
        program: Program,
        recorder: Recorder,
        recording: Recording,
        compare: Callable[[list[int]], None],
        note_exit: Callable[[], None],
    ) -> None:
        self.template, self._gpu = Template(recording, donates=False), recording.resources.functions.gpu
        self._recorder, self._kept, self._compare, self._note_exit = recorder, program.kept, compare, note_exit
        self._site = LaunchSite(self.template, recorder.inputs, recorder.results, self._gpu)
        self._launch = with_x64(program.x64, self._compile(program))

    def in_place_of(self, program: Program) -> Program:
        return replace(program, call=self._call, donated=[False] * len(program.donated), is_launcher=True)

    def _compile(self, program: Program) -> internals.FlatCall:
        device, compiled, count = devices.cuda_device(self._gpu.ordinal), program.compiled, len(program.out_types)
        if any(isinstance(each, jax.NamedSharding) for each in jax.tree.leaves(compiled.output_shardings)):
            raise NotReplayableError("its results lie on a mesh")
        ffi_targets.register(device.platform != "cpu")
        sharding = jax.sharding.make_single_device_sharding(device) if internals.is_committed(compiled) else None
        specs = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in jax.tree.leaves(compiled.args_info)]

        def jaxbridge_launcher(*leaves: jax.Array) -> tuple[jax.Array, ...]:
            types = tuple(
                jax.core.ShapedArray(like.shape, like.dtype, weak_type=getattr(like, "weak_type", False))
                for like in [*program.out_types, *self._site.outputs[count:]]
            )
            results = _launch_p.bind(*(leaves[index] for index in self._kept), site=self._site.number, types=types)
            return (*results[:count], *results[-1:] * self.template.has_exit)

        placed = {} if sharding is None else {"out_shardings": sharding}
        with jax_ops.default_jax_config(), jax.default_device(device):
            launcher = jax.jit(jaxbridge_launcher, **placed).lower(*specs).compile(command_buffers.OFF)
        return internals.callers().flat_call(launcher) or launcher

    def _call(self, *inputs: object) -> Sequence[jax.Array]:
        results = self._launch(*inputs)
        if self.template.has_exit:
            *results, name = results
            address, outcomes = name.unsafe_buffer_pointer(), self._site.outcomes
            if address not in outcomes:
                name.block_until_ready()
            if not outcomes.pop(address):
                self._note_exit()
                raise _core.NeedsDispatch
        if not self._recorder.is_compared:
            self._compare_on([inputs[index] for index in self._kept])
        return results

    def _compare_on(self, parameters: Sequence[object]) -> None:
        table, held = [0] * self.template.width, []
        with gpus.entered(self._gpu), closing(PrivateStream(self._gpu)) as stream, ExitStack() as cleanup:
            for value, like, entry in zip(
                parameters, self._recorder.inputs, self.template.parameter_entries, strict=True
            ):
                if entry >= 0 and isinstance(value, jax.Array):
                    words = value if dtypes.is_numeric(value.dtype) else jax_ops.key_words(value)
                    held.append(_core.export_array(words, None, None, None, False))
                    table[entry] = held[-1].pointer
                elif entry >= 0:
                    table[entry] = cleanup.enter_context(stream.memory(like.nbytes))
                    stream.write(table[entry], np.array(value, like.dtype))
            self._compare(table)
