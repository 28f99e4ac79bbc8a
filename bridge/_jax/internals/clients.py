"""JAX's clients and their streams."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp

from jaxbridge._base.probes import fast_path
from jaxbridge._jax.devices import Device
from jaxbridge._jax.internals.config import top_level
from jaxbridge._jax.internals.versions import callbacks_may_change_thread


def xla_stream(device: Device) -> int:
    """The handle of XLA's compute stream on a GPU, or 0 if JAX will not tell."""

    def probe() -> int:
        seen: list[int] = []
        report = import_module("jax.experimental.buffer_callback").buffer_callback(
            lambda context, out: seen.append(context.stream),
            jax.ShapeDtypeStruct((1,), jnp.int32),
            has_side_effect=True,
        )
        with top_level(), jax.disable_jit(False), jax.default_device(device):
            jax.jit(report)().block_until_ready()
        return seen[0]

    return fast_path("xla_stream", probe) or 0


def private_cpu() -> Device | None:
    """A device of a new client that runs programs on the calling thread; None if JAX will not make one.

    This prevents a deadlock rather than saving time, so JAXBRIDGE_FAST_PATHS does not turn it off.
    """
    try:
        return import_module("jaxlib.xla_client").make_cpu_client(asynchronous=False, num_devices=1).devices()[0]
    except (ImportError, AttributeError, TypeError):
        return None


def thread_settings(
    device: Device | None, stream_id: int
) -> list[tuple[Callable[[], object], Callable[[Any], object], object]]:
    """For this thread's default device and XLA execution stream: what reads it, what writes it, and the value.

    This prevents a deadlock rather than saving time, so JAXBRIDGE_FAST_PATHS does not turn it off.
    """
    holder: Any = jax.default_device
    settings = [] if device is None else [(holder.get_local, holder.set_local, device)]
    if not callbacks_may_change_thread():
        return settings
    extension = import_module("jaxlib._jax")
    return [*settings, (extension.get_execution_stream_id, extension.set_execution_stream_id, stream_id)]


def backends_started() -> bool:
    """False also when JAX will not tell."""
    try:
        return bool(import_module("jax._src.xla_bridge").backends_are_initialized())
    except (ImportError, AttributeError):
        return False


def private_gpu(ordinal: int) -> Device:
    """A device of a new client, whose streams nobody else uses and whose memory is the driver's stream-ordered pool."""
    options = {"platform_name": "cuda", "allocator": "cuda_async", "preallocate": False, "visible_devices": [ordinal]}
    return import_module("jaxlib.xla_client").make_c_api_client("cuda", options).devices()[0]
