"""Deciding from a compiled program's HLO whether it may be replayed. Pure functions.

A recording repeats what the GPU did and nothing else, so only what is listed here is accepted.
"""

import math
import re
from dataclasses import dataclass

from jaxbridge._hlo import BOOKKEEPING, Instruction, UnreadableError, parse
from jaxbridge._replay.obstacle import Obstacle

CALLBACK, PURE_CALLBACK = "jaxbridge_callback", "jaxbridge_pure_callback"

_DEVICE_WORK = """
    abs acos acosh add and asin asinh atan2 atanh bitcast-convert broadcast call cbrt ceil cholesky clamp compare
    complex concatenate convert convolution copy cosh cosine count-leading-zeros divide dot dynamic-slice
    dynamic-update-slice erf exponential exponential-minus-one fft floor fma fusion fusion-done fusion-start gather
    imag iota is-finite log log-plus-one logistic map maximum minimum mulhi multiply negate not opt-barrier or pad
    popcnt power real reduce reduce-precision reduce-window remainder reshape reverse round-nearest-afz
    round-nearest-even rsqrt scaled-dot scatter select select-and-scatter shift-left shift-right-arithmetic
    shift-right-logical sign sine sinh slice sort sqrt subtract tan tanh topk transpose triangular-solve while xor
"""
_OPCODES = BOOKKEEPING | frozenset(_DEVICE_WORK.split())
_LIBRARY_CALLS = re.compile(
    r"""
    __cublas\$(gemm | triangularSolve | lt\$matmul(\$f8)?)
    | __cudnn\$(conv(Forward | BackwardInput | BackwardFilter | BiasActivationForward | ForwardGraph) | norm)
    | __cudnn\$fmha(ScaleBias)?Softmax(Backward)?
    | __cub\$DeviceRadixSort | xla\.gpu\.ext\.cub_(sort_(keys | pairs) | scan)
    | __gpu\$TopK
    | cu_(threefry2x32_ffi | lu_pivots_to_permutation | cholesky_update_ffi)
    | cusolver_(getrf | geqrf | orgqr | potrf)_ffi
    | AllocateBuffer
    """,
    re.VERBOSE,
)
_COLLECTIVES = ("all-", "collective-", "reduce-scatter", "ragged-all", "partition-id", "replica-id")
_HOST_TRAFFIC = ("after-all", "infeed", "outfeed", "send", "recv")

_ARRAY = re.compile(r"\[([^\]]*)\](?:\{([^}]*)\})?")


@dataclass(frozen=True)
class Analysis:
    operations: int
    """How many the text holds outside fusions: a measure of the time to compile it."""
    launches: int
    """The same with loops unrolled: about how many kernels a recording will hold."""
    aliases: dict[int, int]
    """For each result that overwrites a parameter, that parameter's number."""
    constant_bytes: float
    """The size of the largest block that it may only read. A library's block of another kind is shared scratch."""
    sites: tuple[int, ...]
    """The numbers of its pure callbacks, which are device work only if they pass their own check."""


def analyse(text: str, marker: str | None = None) -> Analysis:
    """Raises Obstacle unless the program is pure device work. `marker` names a custom call that must end it."""
    header = text.partition("\n")[0]
    try:
        computations, entry = parse(text)
    except UnreadableError as error:
        raise Obstacle(str(error)) from None
    instructions = [i for computation in computations.values() for i in computation]
    # Callbacks first, since they bring tokens and other consequences with them.
    for instruction in sorted(instructions, key=lambda i: i.target is None):
        if marker is None or instruction.target != marker:
            _check(instruction)
    _check_boundary(header)
    if marker is not None:
        _check_schedule(header, computations[entry], marker)
    operations, launches = (_count(computations, entry, unrolled) for unrolled in (False, True))
    sites = tuple(dict.fromkeys(_site(i) for i in instructions if i.target == PURE_CALLBACK))
    return Analysis(operations, launches, _aliases(header), _constant_bytes(instructions), sites)


def _site(instruction: Instruction) -> int:
    number = instruction.attribute(r"\bsite = (\d+)")
    if number is None:
        raise Obstacle("jaxbridge cannot read its HLO")
    return int(number)


def _check(instruction: Instruction) -> None:
    opcode, target = instruction.opcode, instruction.target
    if target == CALLBACK:
        raise Obstacle("it holds a callback without pure=True, which must run on every call")
    if target is not None and target != PURE_CALLBACK:
        if "callback" in target:
            raise Obstacle("it holds a host callback or a debug print, which must run on every call")
        if not _LIBRARY_CALLS.fullmatch(target):
            raise Obstacle(f"its custom call {target} is not known to be pure device work")
        if "custom_call_has_side_effect=true" in instruction.rest:
            raise Obstacle(f"its custom call {target} has a side effect")
    elif opcode == "conditional":
        raise Obstacle("the host chooses a branch of its cond or switch from the data")
    elif opcode == "while" and _trips(instruction) is None:
        raise Obstacle("the host decides from the data when its while loop ends")
    elif opcode.startswith(_COLLECTIVES):
        raise Obstacle(f"it holds a collective ({opcode})")
    elif opcode.startswith(_HOST_TRAFFIC) or "token[]" in instruction.shape:
        raise Obstacle("it has an effect, which must happen on every call")
    elif "__custom_fusion" in instruction.rest:
        raise Obstacle("it holds a custom fusion, whose addresses the host may compute from the data")
    elif opcode not in _OPCODES and target is None:
        raise Obstacle(f"its operation {opcode} is not known to be pure device work")
    if re.search(r"S\(\d+\)", instruction.shape):
        raise Obstacle("it keeps an array outside the GPU's ordinary memory")
    if "<=" in instruction.shape:
        raise Obstacle("it has a shape that depends on the data")


def _check_schedule(header: str, entry: list[Instruction], marker: str) -> None:
    work = [i for i in entry if i.opcode == "fusion-done" or not i.launches_nothing]
    if "is_scheduled=true" not in header or not work or work[-1].target != marker:
        raise Obstacle("XLA schedules some of its work after the end of the recording")


def _check_boundary(header: str) -> None:
    signature = re.search(r"entry_computation_layout=\{(.*?)\}(?:, [a-z_]+=|$)", header)
    if signature is None:
        raise Obstacle("jaxbridge cannot read its HLO")
    for dims, layout in _ARRAY.findall(signature[1]):
        rank = len(dims.split(",")) if dims else 0
        if layout != ",".join(map(str, reversed(range(rank)))):
            raise Obstacle("an argument or a result is not a plain array in C order")


def _trips(loop: Instruction) -> int | None:
    # A count of zero is written as an empty object.
    count = loop.attribute(r'"known_trip_count":\{(?:"n":"?)?(\d*)"?\}')
    return None if count is None else int(count or 0)


def _count(computations: dict[str, list[Instruction]], name: str, unrolled: bool) -> int:
    total = 0
    for instruction in computations[name]:
        if instruction.opcode in ("while", "call"):
            inner = instruction.attribute(r"\b(?:body|to_apply)=%?([\w.-]+)")
            if inner not in computations:
                raise Obstacle("jaxbridge cannot read its HLO")
            repeats = _trips(instruction) if unrolled and instruction.opcode == "while" else 1
            total += (repeats or 0) * _count(computations, inner, unrolled)
        else:
            total += not instruction.launches_nothing
    return total


def _constant_bytes(instructions: list[Instruction]) -> float:
    # cuFFT reads tables of its own, of any size. With another library present, they could not be told apart.
    libraries = [i for i in instructions if (i.target or "").startswith(("cusolver", "__cublas$triangular"))]
    if not libraries and any(i.opcode == "fft" for i in instructions):
        return math.inf
    return max((i.nbytes or 0 for i in instructions if i.opcode == "constant"), default=0)


def _aliases(header: str) -> dict[int, int]:
    pairs = re.findall(r"\{(\d*)\}: \((\d+), \{\}", header.partition("input_output_alias={")[2])
    return {int(result or 0): int(parameter) for result, parameter in pairs}
