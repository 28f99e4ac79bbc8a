import enum
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, TypeVar, final

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxbridge._base.backend import Backend, Description
from jaxbridge._base.errors import BridgeCaptureError
from jaxbridge._jax.internals import EntryPoints, Unchecked
from jaxbridge._staging.pool import Block, Fence

_Class = TypeVar("_Class", bound=type)

DRIVER_FUNCTIONS: tuple[str, ...]
GRAPH_FUNCTIONS: tuple[str, ...]
CAPTURE_FUNCTIONS: tuple[str, ...]
GPU_ALIGNMENT_BYTES: int
HOST_ALIGNMENT_BYTES: int
FULL_ALIGNMENT: int
STAGING_SIZE: int
gpus_started: list[Gpu]
unsettled_work: dict[Any, None]

@final
class Counters:
    calls: int
    replays: int
    compiles: int
    recordings: int
    copied_bytes: int
    staged_bytes: int
    views_created: int
    cached_views: int

counters: Counters

def start(entry_points: EntryPoints) -> None: ...
def set_annotator(hook: Callable[[Caller], AbstractContextManager[object]] | None) -> None: ...
def set_tree_flatten(function: Callable[[Any], object]) -> None: ...
def stop() -> None: ...
def is_stopped() -> bool: ...
def last_launched() -> str | None: ...
def current_config() -> int: ...
def hold_for_driver(owner: object) -> tuple[int, int]: ...
def drop_queued_owners(*unused: object) -> None: ...
def flatten(tree: object) -> tuple[list[Any], PyTreeDef]: ...

@final
class Buffer:
    pointer: int
    nbytes: int
    device: int
    c_contiguous: bool
    readonly: bool
    is_staged: bool
    is_resolved: bool
    owner: object
    size: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    alignment: int
    def is_shareable(self) -> bool: ...
    def is_broadcast(self) -> bool: ...
    def span(self) -> tuple[int, int]: ...
    def with_owner(self, owner: object) -> Buffer: ...
    def at(self, pointer: int, device: int, owner: object) -> Buffer: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def describe(array: object, backend: Backend) -> Buffer: ...
def wrap_ndarray(
    pointer: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: np.dtype, device: int, owner: object
) -> np.ndarray: ...
def describe_ndarray(array: np.ndarray) -> Buffer: ...
def describe_dlpack(array: object) -> Buffer: ...
def from_description(description: Sequence[object], owner: object) -> Buffer: ...
def make_array(buffer: Buffer, backend: Backend, layout: Buffer | None = None, may_copy: bool = False) -> Any: ...
def allocate_like(layout: Buffer, backend: Backend) -> Buffer: ...
def sharing_key(x: object) -> tuple[tuple[int, ...], Buffer | None] | None: ...
def overlaps(a: Buffer, b: Buffer) -> bool: ...
def overlapping(buffers: list[Buffer | None]) -> set[int] | None: ...

@final
class FieldReader:
    def __init__(
        self,
        fallback: Callable[[Any], Description],
        array_type: type,
        memory_type: type,
        *,
        shape: int,
        strides: int,
        dtype: int,
        memory: int,
        pointer: int,
        device: int,
    ) -> None: ...
    def __call__(self, array: object) -> Description: ...

@final
class FieldCloner:
    def __init__(
        self,
        fallback: Callable[..., object],
        fields: FieldReader,
        allocate: Callable[[type], object],
        memory_block: type,
        *,
        plain: tuple[int, ...],
        objects: tuple[int, ...],
    ) -> None: ...
    def __call__(self, *description: object) -> Any: ...
    def clone(self, prototype: object, pointer: int, nbytes: int, device: int, owner: object) -> Any: ...

@final
class FieldAllocator:
    def __init__(
        self, fallback: Callable[..., object], cloner: FieldCloner, allocate: Callable[[int], object]
    ) -> None: ...
    def __call__(self, shape: tuple[int, ...], dtype: np.dtype, device: int | None) -> Any: ...

@final
class Stream:
    def __init__(self, source: object) -> None: ...
    def is_known(self) -> bool: ...
    def handle(self) -> int: ...

class Context:
    ordinal: int
    def __init__(self, ordinal: int, context: int, addresses: Mapping[str, int], cu: ModuleType) -> None: ...
    def bind(self, addresses: Mapping[str, int]) -> None: ...
    def enter(self) -> int: ...
    def leave(self, previous: int) -> int: ...
    def relax_collection(self, phase: str, info: dict[str, int]) -> None: ...
    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> int: ...
    def synchronize(self, stream: int = ...) -> int: ...
    def order(self, first: int, second: int) -> int: ...

def relaxing_calls(exchange_capture_mode: int, calls: list[int]) -> list[int]: ...

@final
class Gpu(Context):
    deferred_count: int
    deferred_bytes: int
    def __init__(
        self,
        ordinal: int,
        context: int,
        addresses: Mapping[str, int],
        cu: ModuleType,
        find_xla_stream: Callable[[], int] | None,
        new_stream: Callable[[], int],
    ) -> None: ...
    def current_stream(self, backend: Backend) -> Stream: ...
    def is_capturing(self, stream: Stream) -> bool: ...
    def compute_stream(self) -> int: ...
    def staging_stream(self) -> Stream: ...
    def drop_caches(self) -> None: ...
    def xla_waits_for(self, stream: Stream) -> int: ...
    def waits_for_xla(self, stream: Stream) -> int: ...

def make_wait(stream: Stream | None, array: jax.Array) -> int: ...
def export_array(
    array: jax.Array, backend: Backend | None, gpu: Gpu | None, stream: Stream | None, exclusive: bool
) -> Buffer: ...
def borrow_view(buffer: Buffer, device: jax.Device) -> jax.Array: ...

@final
class ViewTable: ...

@final
class ViewCache:
    def reserve(self, arguments: int) -> None: ...
    def table(self, shape: tuple[int, ...], dtype: np.dtype, device: jax.Device) -> ViewTable: ...

@final
class StagingSlot:
    index: int
    offset: int
    layout: Buffer

@final
class StagingBuffers:
    device_block: Buffer | None

def acquire_staging(gpu: Gpu) -> StagingBuffers: ...
def release_staging(gpu: Gpu, staging: StagingBuffers) -> int: ...

class HostStager:
    uploads: list[StagingSlot]
    upload_bytes: int
    def __init__(self, layouts: Sequence[tuple[int, Buffer]], allocator: object) -> None: ...
    @abstractmethod
    def upload_large(self, buffers: Sequence[Buffer]) -> Buffer: ...
    @abstractmethod
    def download_large(self, layout: Buffer, pointer: int) -> Buffer: ...
    @abstractmethod
    def pack(self, block: Block, slot: StagingSlot, buffer: Buffer) -> None: ...
    @abstractmethod
    def take(self, nbytes: int) -> Block: ...
    @abstractmethod
    def allocate_device_block(self, staging: StagingBuffers) -> None: ...
    @abstractmethod
    def fence(self, stream: Stream) -> Fence: ...

class Delivery(enum.Enum):
    EXPORT = ...
    DOWNLOAD = ...

class Action(enum.IntEnum):
    PASS = 0
    SCALAR = 1
    VIEW = 2
    CONVERT = 3
    DONATE = 4
    EMPTY = 5
    PASS_ARRAY = 6

COPIES_PER_KERNEL: int
COPY_BYTES_PER_BLOCK: int
KEPT_BLOCK_SIZE: int

class Protection:
    nbytes: int
    def __init__(self, nbytes: int) -> None: ...
    @abstractmethod
    def prepare(self) -> tuple[int, int]: ...
    @abstractmethod
    def new_block(self) -> Buffer: ...

@final
class DispatchInput:
    offset: int
    def __init__(
        self,
        action: Action,
        convert: Callable[[Any, Any], object] | None = None,
        table: ViewTable | None = None,
        must_copy: bool = False,
    ) -> None: ...

class Route:
    fetch: Callable[[list[Buffer | None]], None] | None
    trace_ref: Callable[[], object] | None
    announce: Callable[[list[object]], None] | None
    is_intercepted: bool
    may_repeat: bool
    def call(self, leaves: list[object], buffers: list[Buffer | None]) -> Any: ...
    def retries(self, error: Exception, is_first: bool) -> bool: ...
    def stand_before(self, inner: Route) -> None: ...

class Dispatch(Route):
    cannot_fail: bool
    def __init__(
        self,
        *,
        function: str,
        dispatch_inputs: list[DispatchInput],
        call: Callable[..., Sequence[object]],
        unchecked: Unchecked | None,
        out_tree: PyTreeDef,
        trace_ref: Callable[[], object] | None,
        views: ViewCache,
        gpu: Gpu | None,
        stream_backends: list[Backend],
        stager: HostStager | None,
        protection: Protection | None,
        borrows_host: bool,
        donate: Callable[..., dict[int, Buffer]] | None,
        target: Backend,
    ) -> None: ...
    @abstractmethod
    def alignment(self) -> int: ...
    @abstractmethod
    def plan_deliveries(
        self, outputs: Sequence[object]
    ) -> tuple[int, list[Delivery | Callable[[jax.Array], object] | None]]: ...
    @abstractmethod
    def await_execution(self, stream: Stream | None, outputs: Sequence[object]) -> None: ...
    @abstractmethod
    def watch(self, outputs: Sequence[object]) -> None: ...
    @abstractmethod
    def finished(self, outputs: Sequence[object]) -> bool: ...
    @abstractmethod
    def rebuild(self, buffer: Buffer) -> object: ...
    @abstractmethod
    def retry_with_layouts(
        self, error: Exception, leaves: Sequence[object], inputs: list[object]
    ) -> Sequence[jax.Array]: ...

@final
class Capture:
    def __init__(self, addresses: Mapping[str, int]) -> None: ...
    def arm(self) -> None: ...
    def pause_python(self) -> None: ...
    def wake(self) -> None: ...
    def close(self) -> None: ...
    def disarm(self) -> tuple[int, int]: ...

def marker_handlers() -> dict[str, object]: ...

STREAM_BLOCK: int
HOST_FLAG: int
CALL_BLOCK: int

@final
class KernelPatches:
    def __init__(
        self,
        node_params: object,
        offsets: Sequence[int],
        arguments: bytes,
        patches: list[tuple[int, int, int]],
    ) -> None: ...

@final
class CudaGraph:
    def __init__(
        self,
        addresses: Mapping[str, int],
        kernels: list[KernelPatches],
        *,
        width: int,
        instantiate: Callable[[], object],
        allow_shared_memory: Callable[[], None],
        new_flag: Callable[[], object] | None,
        alternates: bool,
    ) -> None: ...

class InputKind(enum.IntEnum):
    MEMORY = 0
    JAX_ARRAY = 1
    NUMBER = 2
    BYTES = 3

class OutputKind(enum.IntEnum):
    ARRAY = 0
    TO_HOST = 1

@final
class InputBinding:
    def __init__(
        self,
        kind: InputKind,
        *,
        index: int,
        entry: int,
        layout: Buffer,
        aliased_output: int,
        alignment: int,
        must_copy: bool = False,
        may_alias: bool = False,
    ) -> None: ...

@final
class OutputBinding:
    def __init__(
        self,
        kind: OutputKind,
        *,
        entry: int,
        layout: Buffer,
        out: int,
        donor: InputBinding | None,
        alignment: int,
        offset: int = -1,
        group_bytes: int = 0,
    ) -> None: ...

def can_group_results(backend: Backend | None) -> bool: ...

class NeedsDispatch(Exception): ...

@final
class LaunchState:
    stream: Stream
    is_captured: bool
    earlier_nodes: list[int]
    held: list[Buffer]

class Replay(Route):
    installed: Route | None
    is_warming_up: bool
    warm_up_seconds: float
    exit_score: int
    until_review: int
    watched: Backend | None
    def __init__(self, fallback: Route, gpu: Gpu | None) -> None: ...
    def install(self, route: Route | None) -> None: ...
    @abstractmethod
    def maybe_record(self) -> None: ...
    @abstractmethod
    def record_now(self) -> None: ...
    @abstractmethod
    def review(self) -> None: ...
    @abstractmethod
    def record_for_capture(self, error: BridgeCaptureError) -> None: ...

class BoundRoute(Route):
    needs_examining: bool
    def __init__(
        self,
        *,
        inputs: list[InputBinding],
        outputs: list[OutputBinding],
        unflatten: Callable[[list[object]], object] | None,
        donated_jax: list[int],
        target: Backend,
        call_bytes: int,
        storage: int,
        has_exit: bool,
    ) -> None: ...
    @abstractmethod
    def examine(self, table: list[int]) -> None: ...
    @abstractmethod
    def permit_copy(
        self, index: int, leaves: list[object], buffers: list[Buffer | None], is_needed: bool, is_captured: bool
    ) -> None: ...
    @abstractmethod
    def library_copy(self, index: int, leaf: object, buffer: Buffer) -> Buffer | None: ...
    @abstractmethod
    def first_donor(self, memory: Buffer) -> Buffer: ...
    @abstractmethod
    def rebuild(self, buffer: Buffer) -> object: ...
    @abstractmethod
    def raise_for_argument(self, error: Exception, leaves: Sequence[object]) -> None: ...

class GraphRoute(BoundRoute):
    def __init__(
        self,
        *,
        function: str,
        gpu: Gpu,
        graph: CudaGraph,
        allocator_backend: Backend | None,
        other_backends: list[Backend],
        stager: HostStager | None,
        stream_bytes: int,
        **bindings: object,
    ) -> None: ...
    def run_captured(
        self, leaves: list[object], buffers: list[Buffer | None], stream: Stream, earlier_nodes: list[int]
    ) -> Any: ...
    @abstractmethod
    def append_to_capture(self, state: LaunchState, table: list[int]) -> None: ...
    @abstractmethod
    def copy_strided(self, stream: Stream, destination: Buffer, source: Buffer) -> None: ...
    @abstractmethod
    def allocate_scratch(self, nbytes: int) -> Buffer: ...

class Status(enum.IntEnum):
    DONE = 0
    EXITED = 1
    FAILED = 2

class HostRoute(BoundRoute):
    releases_gil: bool
    def __init__(self, *, address: int, width: int, **bindings: object) -> None: ...
    @abstractmethod
    def convert(self, index: int, leaf: object, buffer: Buffer) -> Buffer: ...
    @abstractmethod
    def stop(self, status: int) -> None: ...

@final
class TreePattern:
    node_type: type | None
    keys: tuple[object, ...] | None
    children: tuple[TreePattern, ...]
    def __init__(
        self,
        node_type: type | None = None,
        children: tuple[TreePattern, ...] = (),
        keys: tuple[object, ...] | None = None,
    ) -> None: ...
    def unflatten(self, leaves: list[Any]) -> Any: ...
    def leaves_of(self, tree: object) -> list[object] | None: ...

class Caller:
    _subject: str
    _is_static: Callable[[object], bool] | None
    @abstractmethod
    def _start(self) -> None: ...
    @abstractmethod
    def _describe_by_protocol(self, leaf: object) -> tuple[Buffer, Backend]: ...
    @abstractmethod
    def _raise_failures(self) -> None: ...
    @abstractmethod
    def _find_statics(self, count: int, keywords: tuple[str, ...]) -> Any: ...
    @abstractmethod
    def _refuse_lost_gradients(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None: ...
    @abstractmethod
    def _diagnose(
        self, args: tuple[object, ...], kwargs: dict[str, object], extras: Any, interceptor: object
    ) -> None: ...
    @abstractmethod
    def _build_route(
        self, args: tuple[object, ...], kwargs: dict[str, object], extras: Any, interceptor: object, config_id: int
    ) -> Route: ...
    @abstractmethod
    def _call_transformed(self, args: tuple[object, ...], kwargs: dict[str, object], extras: Any) -> Any: ...
    def _find_route(
        self, args: tuple[object, ...], kwargs: dict[str, object], leaves: list[object], buffers: list[Buffer | None]
    ) -> Route | None: ...

class Computation(Caller, metaclass=ABCMeta):
    _has_one_result: bool
    def _call_flat(self, leaves: tuple[object, ...]) -> Any: ...

class SavedComputation(Computation, metaclass=ABCMeta):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

def called_directly(subclass: _Class) -> _Class: ...
def compute(
    self: Computation, /, *args: object, out: object = None, temp_storage: object = None, **kwargs: object
) -> Any: ...

class Function(Caller):
    @abstractmethod
    def _bind(self, instance: object, owner: type | None = None) -> Any: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

callback_sites: dict[int, Callable[[], Any]]

def in_callback() -> bool: ...
def current_run() -> tuple[int, int]: ...
def running_callbacks() -> int: ...
def callback_registration(on_gpu: bool) -> tuple[Any, dict[str, object]]: ...
def first_kept(shared: list[Buffer]) -> int: ...

class Site:
    runners: dict[int, CallbackRunner]
    @abstractmethod
    def open(self, device: int, stream: int) -> CallbackRunner | LaunchRunner: ...
    @abstractmethod
    def describe_failure(self, error: BaseException) -> str: ...
    def runner(self, device: int, stream: int) -> CallbackRunner: ...

class CallbackRunner:
    inputs: list[Buffer]
    outputs: list[Buffer]
    gpu: Gpu | None
    stream: Stream | None
    function: Callable[..., Any]
    shares_inputs: bool
    shares_outputs: bool
    is_direct: bool
    def __init__(
        self,
        *,
        function: Callable[..., Any],
        backend: Backend,
        inputs: list[Buffer],
        outputs: list[Buffer],
        inplace: bool,
        gpu: Gpu | None,
        stream: Stream | None,
        location: int,
    ) -> None: ...
    @abstractmethod
    def prepare(self, outputs: list[Buffer]) -> None: ...
    @abstractmethod
    def call_at_top_level(self, function: Callable[..., Any], arguments: list[Any], outs: list[Any] | None) -> Any: ...
    @abstractmethod
    def copy_arguments(self, inputs: list[Buffer]) -> list[object]: ...
    @abstractmethod
    def make_outs(self) -> list[Any]: ...
    @abstractmethod
    def store(self, index: int, result: object, destination: Buffer) -> None: ...
    @abstractmethod
    def report_written(self, index: int) -> None: ...
    @abstractmethod
    def report_kept(self, shared: list[Buffer]) -> None: ...
    def execute(self, inputs: list[Buffer], outputs: list[Buffer]) -> None: ...
    def run(self, inputs: list[Buffer], outputs: list[Buffer]) -> None: ...
    def run_in_scope(self, inputs: list[Buffer], outputs: list[Buffer]) -> None: ...
    def call(self, inputs: list[Buffer], outputs: list[Buffer], shared: list[Buffer]) -> int: ...
    def invoke(self, function: Callable[..., Any], arguments: list[Any], outs: Any) -> Any: ...
    def copies(self, inputs: list[Buffer], start: int) -> list[object]: ...
    def copy_out(self, index: int, result: object, destination: Buffer) -> int: ...

@final
class WithSettings:
    def __init__(self, function: Callable[[Any, Any], Any], settings: list[Any]) -> None: ...
    def __call__(self, arguments: Any, outs: Any) -> Any: ...

@final
class LaunchRunner:
    # It is a CallbackRunner that needs none of the abstract methods.
    def __init__(
        self,
        *,
        graph: CudaGraph,
        gpu: Gpu,
        stream: Stream,
        inputs: list[Buffer],
        outputs: list[Buffer],
        entries: list[int],
        block: Buffer,
        outcomes: dict[int, bool],
    ) -> None: ...
