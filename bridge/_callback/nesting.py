"""JAX inside a callback on the CPU. It gets a client of its own, since the program's is busy waiting for the callback.

That client has a limit on executions in flight and a pool of threads, and the outer programs may hold all of both.
"""

import threading

import jax

from jaxbridge import _compat
from jaxbridge._devices import Device

_lock = threading.Lock()
# One for each depth of nesting.
_devices: list[Device] = []


def depth() -> int:
    """Of what is being traced now. JAX traces a function anew under each default device."""
    default = jax.config.jax_default_device
    return next((at + 1 for at, device in enumerate(_devices) if default is not None and device is default), 0)


def device_within(depth: int) -> Device | None:
    """The default device inside a callback that was traced at this depth."""
    with _lock:
        if depth == len(_devices):
            _devices.append(_compat.private_cpu())
        return _devices[depth]
