"""Parsing a compiled program's HLO text."""

import math
import re
from typing import NamedTuple

BOOKKEEPING = frozenset({"add-dependency", "bitcast", "constant", "get-tuple-element", "parameter", "tuple"})
"""These launch nothing."""

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*\) -> .* )?\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?[\]})]) ([a-z][\w-]*)\((.*)")
# Names from the user's code appear here, and could pass for attributes.
_METADATA = re.compile(r'\bmetadata=\{(?:"(?:[^"\\]|\\.)*"|[^"}])*\}')


class UnreadableError(Exception):
    pass


class Instruction(NamedTuple):
    is_root: bool
    name: str
    shape: str
    opcode: str
    rest: str

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.rest)
        return found and found[1]

    @property
    def operands(self) -> list[str]:
        listed = self.rest.partition(")")[0]
        names = re.findall(r"%([\w.-]+)", listed)
        if listed and not names and self.opcode not in ("parameter", "constant"):
            raise UnreadableError(f"jaxbridge cannot read the operands of {self.name}")
        return names

    @property
    def target(self) -> str | None:
        return self.attribute(r'\bcustom_call_target="([^"]*)"') if self.opcode == "custom-call" else None

    @property
    def nbytes(self) -> int | None:
        """None for a tuple."""
        found = re.match(r"[a-z]+?(\d*)(?:e\w+)?\[([\d,]*)\]", self.shape)
        return found and math.prod(map(int, re.findall(r"\d+", found[2]))) * -(-int(found[1] or 8) // 8)

    @property
    def launches_nothing(self) -> bool:
        return self.opcode in BOOKKEEPING or self.opcode == "fusion-done" or self.nbytes == 0


Computations = dict[str, list[Instruction]]


def parse(text: str) -> tuple[Computations, str]:
    """Each computation's instructions in the order that they run, and the name of the entry."""
    computations: Computations = {}
    entry, current = None, None
    for line in text.splitlines()[1:]:
        if current is None:
            if opening := _HEADER.match(line):
                current = computations[opening[2]] = []
                entry = opening[2] if opening[1] else entry
        elif line.startswith("}"):
            current = None
        elif found := _INSTRUCTION.match(_METADATA.sub("", line)):
            current.append(Instruction(bool(found[1]), found[2], found[3], found[4], found[5]))
        elif line.strip():
            raise UnreadableError(f"its HLO has a line that jaxbridge cannot read ({line.strip()[:60]})")
    if entry is None or current is not None:
        raise UnreadableError("jaxbridge cannot read its HLO")
    return computations, entry
