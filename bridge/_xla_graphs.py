"""Finding programs whose arguments are not safe in XLA's own CUDA graphs, which it calls command buffers.

XLA updates such a graph when an address changes. CUDA refuses to move a copy node between memory that a context
owns (cudaMalloc, so CuPy's and torch's pools) and memory that none does (XLA's pool, cudaMallocAsync). XLA fails that
call but remembers its addresses, so the next call with them runs the graph on the old ones, and reports nothing.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxbridge import _hlo, _registry
from jaxbridge._hlo import Computations, Instruction

OFF = {"xla_gpu_enable_command_buffer": ""}
REASON = "the program copies it inside a CUDA graph, which cannot follow it from one allocator to another"

# XLA's default for xla_gpu_graph_min_graph_size.
_LEAST_COMMANDS = 5
_SETTINGS = re.compile(r"command_buffer|min_graph_size")
_FORWARDS = ("bitcast", "add-dependency", "opt-barrier", "while")
_MOVES = ("bitcast", "reshape", "copy", "slice", "dynamic-slice", "get-tuple-element")
_KERNEL_LIBRARIES = ("__cublas$gemm", "__cublas$lt", "__cudnn$")

Foreign = bool | tuple["Foreign", ...]
"""Whether a value may lie in an argument's memory; for a tuple, whether each element may."""

has_failed = False
"""A graph has failed although its program looked safe, so none is trusted."""


def notice(error: Exception) -> bool:
    """Whether `error` is such a failure. If so, every function chooses its program again."""
    global has_failed
    if not re.search(r"Failed to set (mem(cpy|set)|.*child).* node params", str(error), re.IGNORECASE):
        return False
    has_failed = True
    _registry.generation[0] += 1
    return True


def are_unsafe(text: str | None, options: Mapping[str, Any]) -> bool:
    """Whether a program that was compiled with `options` may copy an argument inside a graph. In doubt, yes."""
    if OFF.items() <= options.items():
        return False
    if has_failed or text is None:
        return True
    is_customised = _SETTINGS.search(" ".join([*options, os.environ.get("XLA_FLAGS", "")]))
    try:
        computations, entry = _hlo.parse(text)
        # XLA may put any value in memory that is donated.
        donates = "input_output_alias={" in text.partition("\n")[0]
        return _Search(computations, 1 if is_customised else _LEAST_COMMANDS, donates).finds(entry, True)
    except (_hlo.UnreadableError, LookupError, RecursionError):
        return True


def _any(foreign: Foreign) -> bool:
    return any(map(_any, foreign)) if isinstance(foreign, tuple) else foreign


class _Search:
    """A graph is a run of at least `least` commands. Loops and branches end a run, and have runs of their own."""

    def __init__(self, computations: Computations, least: int, donates: bool) -> None:
        self._computations, self._least, self._donates = computations, least, donates

    def finds(self, name: str, parameter: Foreign) -> bool:
        values: dict[str, Foreign] = {}
        commands, has_copy = 0, False
        for instruction in self._computations[name]:
            operands = [values[operand] for operand in instruction.operands]
            values[instruction.name] = self._follow(instruction, operands, parameter)
            if instruction.opcode in ("while", "conditional"):
                commands, has_copy = 0, False
                if any(self.finds(*inner) for inner in self._nested(instruction, operands)):
                    return True
            elif instruction.opcode not in _hlo.BOOKKEEPING:
                count, may_copy = self._commands(instruction)
                commands += count
                has_copy |= may_copy and (self._donates or _any(tuple(operands)))
                if has_copy and commands >= self._least:
                    return True
        return False

    @staticmethod
    def _follow(instruction: Instruction, operands: Sequence[Foreign], parameter: Foreign) -> Foreign:
        match instruction.opcode:
            case "parameter":
                return parameter
            case "tuple":
                return tuple(operands)
            case "get-tuple-element" if isinstance(operands[0], tuple):
                return operands[0][int(re.findall(r"\bindex=(\d+)", instruction.rest)[0])]
            case "get-tuple-element" | "conditional" | "call":
                return _any(tuple(operands))
        return instruction.opcode in _FORWARDS and operands[0]

    @staticmethod
    def _nested(instruction: Instruction, operands: Sequence[Foreign]) -> list[tuple[str, Foreign]]:
        def named(*keys: str) -> list[str]:
            return [re.findall(rf"\b{key}=%([\w.-]+)", instruction.rest)[0] for key in keys]

        if instruction.opcode == "while":
            return [(name, operands[0]) for name in named("condition", "body")]
        listed = instruction.attribute(r"\bbranch_computations=\{([^}]*)\}")
        names = re.findall(r"%([\w.-]+)", listed) if listed else named("true_computation", "false_computation")
        return [(name, operands[1 + index]) for index, name in enumerate(names)]

    def _commands(self, instruction: Instruction) -> tuple[int, bool]:
        """How many commands it may become, and whether one may be a copy."""
        if instruction.opcode == "copy":
            return 1, True
        if instruction.opcode in ("fusion-done", "fft"):
            return 1, False
        if (target := instruction.target) is not None:
            # A library may clear or copy its results and its workspace.
            return 1, self._donates or not target.startswith(_KERNEL_LIBRARIES)
        if instruction.opcode not in ("fusion", "fusion-start"):
            return self._least, True
        inner = {i.name: i for i in self._computations[instruction.attribute(r"\bcalls=%([\w.-]+)") or ""]}
        if any(i.opcode in ("sort", "custom-call") for i in inner.values()):
            return self._least, True
        root = [i for i in inner.values() if i.is_root][-1]
        results = [inner[name] for name in root.operands] if root.opcode == "tuple" else [root]
        copies = sum(_only_moves(result, inner) for result in results)
        return max(1, copies), copies > 0


def _only_moves(value: Instruction, fusion: Mapping[str, Instruction]) -> bool:
    """XLA may replace the kernel of a fusion that computes nothing by a copy."""
    while value.opcode in (*_MOVES, "dynamic-update-slice"):
        value = fusion[value.operands[value.opcode == "dynamic-update-slice"]]
    return value.opcode == "parameter"
