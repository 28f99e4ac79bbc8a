"""Pickling a wrapped function: the function and its options travel, and nothing that was compiled.

An engine such as Dask sends the function again with each task. So it travels as one string of bytes, by which a
process recognises a function that it has compiled before, and tells it from one whose closure has changed.

Stored pickles name `load`, `set_up`, `restore_jitted`, `find_device`, the classes of `_wrap` and
`_callback.api.callback`, which must therefore stay where they are and take what they take.
"""

import collections
import copyreg
import functools
import hashlib
import io
import pickle
import sys
import threading
from typing import Any

import cloudpickle
import jax

from jaxbridge import _core
from jaxbridge._base.errors import BridgeError, BridgeTypeError, BridgeValueError, error_context, quoted
from jaxbridge._base.leaf_types import JITTED
from jaxbridge._jax.devices import Device
from jaxbridge._program.source import name_of
from jaxbridge._runtime import startup

FORMAT = 1
_KEPT = 32

_lock = threading.Lock()
_recent: collections.OrderedDict[bytes, object] = collections.OrderedDict()


def reduce(function: Any) -> str | tuple[object, ...]:
    if _is_importable(function):
        return str(function.__qualname__)
    stream = io.BytesIO()
    with error_context(f"{name_of(function)} cannot be pickled"):
        try:
            _Pickler(stream, protocol=5).dump(function)
        except (TypeError, pickle.PicklingError) as error:
            if isinstance(error, BridgeError):
                raise
            raise BridgeTypeError(f"{quoted(error)}. Pass that object as an argument, or make it inside.") from error
    return load, (FORMAT, stream.getvalue())


def load(version: int, payload: bytes) -> Any:
    if version > FORMAT:
        raise BridgeValueError("This function was pickled by a later jaxbridge. Install the same release everywhere.")
    key = hashlib.sha256(payload).digest()
    # Unpickling imports modules, so it cannot be done under the lock.
    function = _recent.get(key) or _Unpickler(io.BytesIO(payload)).load()
    with _lock:
        function = _recent.setdefault(key, function)
        _recent.move_to_end(key)
        dropped = _recent.popitem(last=False) if len(_recent) > _KEPT else None
    del dropped
    return function


def set_up(function: Any, recipe: tuple[object, dict[str, object], dict[str, object]]) -> None:
    function._follow(*recipe)


def restore_jitted(jitted: Any, state: tuple[object, dict[str, object]]) -> None:
    jitted.__setstate__(state[0])
    vars(jitted).update(state[1])


def find_device(platform: str, number: int) -> Device:
    startup.start()
    try:
        return next(device for device in jax.devices(platform) if device.id == number)
    except (RuntimeError, StopIteration):
        raise BridgeValueError(
            f"A pickled function is tied to {platform} device {number}, which this process does not have. "
            "Give it the same devices, or leave the choice of device to each process."
        ) from None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        # A function may use one of our public names, which is stored under the private module that defined it then.
        is_public = module.startswith("jaxbridge._") and name in sys.modules["jaxbridge"].__all__
        return super().find_class("jaxbridge" if is_public else module, name)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> object:
        if issubclass(type(value), _core.Function | JITTED):
            if _is_importable(value):
                return value.__qualname__
            # The state follows the blank object, so that a function may refer to itself.
            blank = copyreg.__newobj__, (type(value),)  # type: ignore[attr-defined]
            if isinstance(value, JITTED):
                # JAX leaves out the attributes, without which it cannot be traced or lowered.
                return *blank, (value.__getstate__(), vars(value)), None, None, restore_jitted
            return *blank, value._recipe(), None, None, set_up
        if isinstance(value, jax.Device):
            return find_device, (value.platform, value.id)
        if isinstance(value, jax.stages.Compiled):
            raise BridgeTypeError("a Compiled belongs to its process. Wrap the jitted function instead.")
        if isinstance(value, jax.export.Exported):
            return jax.export.deserialize, (value.serialize(vjp_order=int(value.has_vjp())),)
        return super().reducer_override(value)


def _is_importable(function: object) -> bool:
    """Whether another process would find it by its name, as it would a decorated function of a module."""
    module = getattr(function, "__module__", None) or "__main__"
    by_value = cloudpickle.list_registry_pickle_by_value()
    if module in ("__main__", "__mp_main__") or any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    path = getattr(function, "__qualname__", "").split(".")
    return functools.reduce(lambda at, name: getattr(at, name, None), path, sys.modules.get(module)) is function
