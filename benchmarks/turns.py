"""The timing that all speed benchmarks share: contenders take turns, and a figure is a median with its spread."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from machine import Machine

TURN_SECONDS = 0.02


def time_turn(machine: Machine, call: Callable[[], Any], count: int) -> tuple[float, Any]:
    """Microseconds per call, with the device drained at both ends."""
    machine.drain()
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    machine.drain(result)
    return (time.perf_counter() - start) / count * 1e6, result


def calls_in(seconds: float, machine: Machine, call: Callable[[], Any], *, warm_up: int, trial: int) -> int:
    """How many calls fill a turn, judged from `trial` of them."""
    time_turn(machine, call, warm_up)
    return max(1, round(seconds * 1e6 / time_turn(machine, call, trial)[0]))


def schedule(names: Iterable[str], rounds: int) -> Iterator[str]:
    """The order alternates, so that drift favours nobody."""
    order = list(names)
    for _ in range(rounds):
        order.reverse()
        yield from order


def summary(samples: list[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(samples, n=4)
    return {"median": median, "q1": low, "q3": high}


def ratio(numerators: list[float], denominators: list[float]) -> dict[str, float]:
    """Taken within each round."""
    return summary([above / below for above, below in zip(numerators, denominators, strict=True)])


def cell(figures: dict[str, float] | None, digits: int) -> str:
    if figures is None:
        return ""
    return f"{figures['median']:,.{digits}f} ± {(figures['q3'] - figures['q1']) / 2:,.{digits}f}"
