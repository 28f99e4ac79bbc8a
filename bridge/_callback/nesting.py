"""JAX inside a callback, kept apart from the program that is waiting for it.

On the CPU it gets a client of its own. A client has a limit on executions in flight and a pool of threads, and the
outer programs may hold all of both.
"""

import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxbridge import _compat
from jaxbridge._devices import Device

_lock = threading.Lock()
# One for each depth of nesting.
_devices: list[Device | None] = []


def depth() -> int:
    """Of what is being traced now. JAX traces a function anew under each default device."""
    default = jax.config.jax_default_device
    return next((at + 1 for at, device in enumerate(_devices) if default is not None and device is default), 0)


def set_apart(function: Callable[[Any, Any], Any], cpu_depth: int | None) -> Callable[[Any, Any], Any]:
    """`cpu_depth` is the depth at which the callback was traced, or None on a GPU."""
    with _lock:
        if cpu_depth == len(_devices):
            _devices.append(_compat.private_cpu())
    device = None if cpu_depth is None else _devices[cpu_depth]
    is_top_level, default_device = _compat.top_level_test(), jax.default_device

    def on_own_client(arguments: Any, outs: Any) -> Any:
        with default_device(device):
            return function(arguments, outs)

    placed = function if device is None else on_own_client

    def apart(arguments: Any, outs: Any) -> Any:
        if is_top_level():
            return placed(arguments, outs)
        # An eager transformation has run the program on its own thread.
        with _compat.top_level():
            return placed(arguments, outs)

    return apart
