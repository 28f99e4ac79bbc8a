"""What happens when running or copying fails: naming the function, and making room when memory runs out."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from jax.errors import JaxRuntimeError

from jaxbridge import _compat, _core, _cuda, _devices, _driver, _memory, _pending, _registry, _runtime
from jaxbridge._backend import call_hook
from jaxbridge._errors import BridgeDriverError, BridgeError, BridgeExecutionError, BridgeMemoryError

T = TypeVar("T")


def synchronize() -> None:
    """Wait for all bridged work, and raise what has failed since it was last reported.

    On each GPU that jaxbridge has used, this waits for the whole device.
    """
    _runtime.start()
    attempt("synchronize", _drain_gpus)
    _pending.raise_failures(wait=True)


def _drain_gpus() -> None:
    for gpu in _cuda.gpus_in_use():
        with _cuda.entered(gpu):
            gpu.synchronize()


def attempt(subject: str, action: Callable[[], T], only_memory: bool = False) -> T:
    """Run an action that can safely be repeated. `only_memory` leaves its other errors as they are."""
    is_first = True
    while True:
        try:
            return action()
        except Exception as error:
            if (only_memory and not _is_out_of_memory(error)) or not should_retry(subject, error, is_first):
                raise
        is_first = False


def should_retry(subject: str, error: Exception, may_retry: bool) -> bool:
    """Raises a better error where there is one. False means that `error` should go on as it is."""
    if _is_out_of_memory(error):
        _free_caches()
        if may_retry:
            return True
        raise BridgeMemoryError(f"{subject}: out of memory: {error}\n{_holders()}") from error
    message = str(error) if str(error).startswith(f"{subject}:") else f"{subject}: {error}"
    if isinstance(error, BridgeDriverError) or (isinstance(error, JaxRuntimeError) and "CUDA_ERROR" in message):
        raise BridgeExecutionError(f"{message} {_suspect()}") from error
    if isinstance(error, BridgeError) and message != str(error):
        raise type(error)(message) from error.__cause__
    if isinstance(error, JaxRuntimeError) and not isinstance(error, BridgeError):
        raise BridgeExecutionError(message) from error
    return False


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError | ValueError) and str(error).startswith("RESOURCE_EXHAUSTED"):
        return True
    return isinstance(error, MemoryError)


def _suspect() -> str:
    last = _core.last_launched()
    launched = "" if last is None else f", and the last function that jaxbridge launched was {last}"
    return f"A kernel may have faulted{launched}. Rerun with CUDA_LAUNCH_BLOCKING=1 to find it."


def _free_caches() -> None:
    # Results caught in reference cycles hold XLA's memory too.
    gc.collect()
    for gpu in _cuda.gpus_in_use():
        with _cuda.entered(gpu):
            gpu.drop_caches()
    _memory.pool().free_idle()
    _compat.entry_points().collect()


def _holders() -> str:
    lines = []
    for gpu in _cuda.gpus_in_use():
        with _cuda.entered(gpu):
            free, total = _driver.call("cuMemGetInfo")
        stats = _devices.cuda_device(gpu.ordinal).memory_stats() or {}
        in_use, limit = stats.get("bytes_in_use", 0), stats.get("bytes_limit", total)
        held = {f"JAX ({_gib(in_use)} in use, limit {_gib(limit)})": stats.get("pool_bytes") or in_use}
        for backend in _registry.loaded_backends():
            if backend.pool_bytes is not None:
                with suppress(BridgeError, TypeError):
                    held[backend.name] = int(call_hook(backend, "pool_bytes", gpu.ordinal))
        held["other libraries and processes"] = max(total - free - sum(held.values()), 0)
        holders = "; ".join(f"{name} {_gib(nbytes)}" for name, nbytes in held.items())
        lines.append(f"cuda:{gpu.ordinal} has {_gib(free)} of {_gib(total)} free. Held by: {holders}.")
    remedy = "Drop arrays, free a library's cached blocks, or change XLA_CLIENT_MEM_FRACTION."
    return "\n".join([*lines, remedy if lines else "Drop arrays, or use smaller ones."])


def _gib(nbytes: int) -> str:
    return f"{nbytes / (1 << 30):.2f} GiB"
