"""This module examines a call of a saved plan, once for each signature."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxbridge import _core
from jaxbridge._base import registry
from jaxbridge._base.backend import HOST, Backend, check_dtype
from jaxbridge._base.errors import BridgeTypeError, BridgeValueError, error_context, type_name
from jaxbridge._base.leaf_types import Role, kind_of
from jaxbridge._core import Buffer
from jaxbridge._replay import destinations
from jaxbridge._saved.manifest import Leaf, Manifest

# A Python number may stand for these dtypes, as JAX would convert it.
_FLOATS = ("float32", "float64", "complex64", "complex128")
_NUMBERS = {bool: ("bool",), int: ("int32", "int64", *_FLOATS), float: _FLOATS, complex: _FLOATS[2:]}


class Given(NamedTuple):
    """This is a leaf of a call. A Python number has no backend and no memory."""

    path: str
    subject: str
    backend: Backend | None = None
    device: int = HOST


class Signature(NamedTuple):
    """This is what holds for all the calls that share a route."""

    inputs: list[Given]
    storage: Given | None
    outs: list[Given | None]

    @property
    def written(self) -> list[Given]:
        """These follow the arguments among the leaves."""
        return [each for each in (self.storage, *self.outs) if each is not None]


def examine(
    manifest: Manifest,
    leaves: Sequence[object],
    paths: Sequence[str],
    extras: Sequence[object],
    out_paths: Sequence[str],
) -> Signature:
    """Raise unless the plan can take these. `extras` is the storage and then each `out`; any may be None."""
    inputs, memories = list[Given](), list[tuple[Given, Buffer]]()
    for leaf, path, wanted in zip(leaves, paths, manifest.inputs, strict=True):
        with error_context(subject := f"{manifest.name}: {path}"):
            if kind_of(type(leaf)).role is Role.SCALAR:
                _check_number(leaf, wanted)
                inputs.append(Given(path, subject))
                continue
            given, memory = _read(leaf, path, subject)
            _check_array(memory, wanted)
        inputs.append(given)
        memories.append((given, memory))
    storage, *outs = destinations.examine(
        manifest.name, extras, out_paths, manifest.outputs, manifest.temp_storage_bytes, _read, memories
    )
    return Signature(inputs, storage, outs or [None] * len(manifest.outputs))


def not_an_array(leaf: object) -> BridgeTypeError:
    return BridgeTypeError(
        f"a saved plan cannot take a {type_name(type(leaf))}. Pass a NumPy, CuPy or torch array, or one of a library "
        "that has a backend. For a PRNG key, pass its jax.random.key_data as such an array."
    )


def _read(leaf: object, path: str, subject: str) -> tuple[Given, Buffer]:
    kind = kind_of(type(leaf))
    if kind.role is not Role.FOREIGN or kind.backend is None:
        raise not_an_array(leaf)
    if kind.backend.intercept is not None and kind.backend.intercept([leaf]) is not None:
        raise BridgeValueError(
            f"{kind.backend.name} is differentiating or tracing it, and a saved plan has no derivative. "
            + (kind.backend.gradients.remedy if kind.backend.gradients else "Pass a plain array.")
        )
    if (memory := _core.describe(leaf, kind.backend)).is_staged:
        raise BridgeTypeError(f"the {kind.backend.name} backend gives no address for it. Pass a NumPy array.")
    return Given(path, subject, kind.backend, memory.device), memory


def _check_number(number: object, wanted: Leaf) -> None:
    cls = next(cls for cls in _NUMBERS if isinstance(number, cls))
    if not wanted.by_value or wanted.dtype.name not in _NUMBERS[cls]:
        raise BridgeTypeError(f"the plan is for {wanted}, and this is a Python {cls.__name__}. Pass such an array.")


def _check_array(memory: Buffer, wanted: Leaf) -> None:
    if (memory.dtype, memory.shape) != (wanted.dtype, wanted.shape):
        raise BridgeTypeError(
            f"the plan is for {wanted}, and this is {memory.dtype}{list(memory.shape)}. "
            "Convert it, or save another plan."
        )
    if wanted.by_value and memory.device != HOST:
        raise BridgeValueError("the plan was made for a number. Pass one, or save a plan that is made for an array.")


def check_devices(signature: Signature, here: int) -> None:
    """Raise unless each array is where the plan runs. An argument may also be on the host."""
    for given in (*(each for each in signature.inputs if each.device != HOST), *signature.written):
        if given.device != here:
            found, wanted = ("cpu" if at == HOST else f"cuda:{at}" for at in (given.device, here))
            raise BridgeValueError(f"{given.subject}: it is on {found}, and the plan runs on {wanted}. Move it there.")


def result_library(manifest: Manifest, signature: Signature) -> tuple[Backend, int]:
    """Results are like the first `out`, or else the first array on a GPU, or else the first array."""
    arrays = [given for given, leaf in zip(signature.inputs, manifest.inputs, strict=True) if not leaf.by_value]
    models = [*filter(None, signature.outs), *sorted(arrays, key=lambda given: given.device == HOST)]
    backend, device = (models[0].backend, models[0].device) if models else (registry.by_name("numpy"), HOST)
    assert backend is not None
    with error_context(f"{manifest.name}: a result"):
        for leaf in manifest.outputs:
            check_dtype(backend, leaf.dtype)
    return backend, device
