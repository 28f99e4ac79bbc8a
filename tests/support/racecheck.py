"""Telling races from the false reports of racecheck 2025.3, which names pairs that a barrier keeps apart."""

import collections
import re


def phases(sass):
    """For each instruction of a fused kernel, find the block's barriers that can be the last one before it."""
    text = sass.partition(".text.jaxbridge_fused:")[2].partition("//----")[0]
    code, labels = [], {}
    for label, offset, instruction in re.findall(r"(?m)^(\S+):|/\*(\w{4,})\*/\s+(.*?);", text):
        if label:
            labels[label] = len(code)
        else:
            code.append((int(offset, 16), instruction))
    barriers = {at for at, (_, each) in enumerate(code) if re.match(r"BAR\.(SYNC|RED)\S* 0x0\b(?!, 0x)", each)}
    found = collections.defaultdict(set)
    for barrier in [-1, *barriers]:
        waiting = [barrier + 1]
        while waiting:
            if (at := waiting.pop()) == len(code) or barrier in found[code[at][0]]:
                continue
            offset, instruction = code[at]
            found[offset].add(barrier)
            # BSSY only names where its threads will meet again.
            targets = [] if "BSSY" in instruction else re.findall(r"[.$][\w$]+", instruction)
            waiting += [labels[name] for name in targets if name in labels]
            waiting += [] if at in barriers or re.match(r"BRA `|EXIT|RET", instruction) else [at + 1]
    return found


def races(output, sass, launches):
    """Return the pairs that are reported in every launch, and can run between the same two barriers."""
    reports = [re.findall(r"fused\+0x(\w+)", report) for report in output.split("Race reported")[1:]]
    pairs = [frozenset([int(first, 16), int(other, 16)]) for first, *others in reports for other in set(others)]
    phase, always = phases(sass), [pair for pair, count in collections.Counter(pairs).items() if count >= launches]
    assert all(phase[offset] for pair in always for offset in pair), "the machine code was misread"
    return [pair for pair in always if phase[min(pair)] & phase[max(pair)]]
