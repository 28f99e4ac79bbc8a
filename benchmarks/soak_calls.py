"""The soak's random functions, arrays and calls. Values are small integers, so every result is exact."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from machine import Machine

import jaxbridge

Array = Any
DTYPES = ["float32", "float32", "float64", "int32", "int64"]
_SPIN = 'extern "C" __global__ void spin() { long long start = clock64(); while (clock64() - start < 500000); }'


@dataclass(frozen=True)
class Library:
    """`make` and `read` are the library's own conversions."""

    name: str
    type: type
    make: Callable[[np.ndarray], Array]
    read: Callable[[Array], np.ndarray]
    on_host: bool = True


def _to_jax(values: np.ndarray) -> Array:
    with jax.enable_x64(True):
        return jax.device_put(values.copy())


class World:
    """What all threads share: the libraries, the streams and the shapes."""

    def __init__(self, machine: Machine, rng: random.Random) -> None:
        self.machine, self.torch = machine, None
        self.libraries = [
            Library("numpy", np.ndarray, np.array, np.array),
            Library("jax", jax.Array, _to_jax, np.array),
        ]
        # One shape is large enough to be staged in chunks.
        self.shapes = [(rng.randint(1, 12), rng.randint(1, 200)) for _ in range(20)] + [(0, 3), (1, 1), (3, 100_000)]
        if find_spec("torch"):
            import torch

            torch.set_num_threads(1)
            self.torch, device = torch, "cuda" if machine.is_gpu else "cpu"
            make = functools.partial(torch.tensor, device=device)
            self.libraries.append(
                Library("torch", torch.Tensor, make, lambda x: x.numpy(force=True), not machine.is_gpu)
            )
        self.streams: list[Any] = []
        if machine.is_gpu:
            cupy = machine.xp
            self.libraries += [Library("cupy", cupy.ndarray, cupy.array, cupy.asnumpy, False)] * 2
            self.streams = [cupy.cuda.Stream.null, cupy.cuda.Stream()]
            self.streams += [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]
            self._spin = cupy.RawKernel(_SPIN, "spin")

    @contextlib.contextmanager
    def on(self, streams: tuple[Any, ...]) -> Iterator[None]:
        """CuPy's stream, and torch's."""
        with contextlib.ExitStack() as stack:
            if streams:
                stack.enter_context(streams[0])
            if streams and self.torch is not None:
                cuda, handle = self.torch.cuda, streams[1].ptr
                stack.enter_context(cuda.stream(cuda.ExternalStream(handle) if handle else cuda.default_stream()))
            yield

    def delay(self, streams: tuple[Any, ...], rng: random.Random) -> None:
        """Holds a stream up now and then, so that a missing wait shows."""
        if streams and rng.random() < 0.2:
            self._spin((1,), (1,), (), stream=rng.choice(streams))


def _axpy(constant: int, x: Array, y: Array, scale: int) -> Any:
    return x * scale + y + constant


def _tree(constant: int, x: Array, y: Array, scale: int) -> Any:
    return {"same": x, "turned": (x - y).T, "total": (x * scale + constant).sum(1, dtype=x.dtype)}


def _product(constant: int, x: Array, y: Array, scale: int) -> Any:
    return x @ y.T * scale + constant


def _loop(constant: int, x: Array, y: Array, scale: int) -> Any:
    return jax.lax.while_loop(lambda at: at[0] < scale, lambda at: (at[0] + 1, at[1] + x), (0, y + constant))[1]


def _with_callback(add: Callable[..., Any], constant: int, x: Array, y: Array, scale: int) -> Any:
    return add(x * scale, y) + constant


@dataclass
class Function:
    kind: str
    wrapped: Any
    reference: Callable[..., Any]
    signatures: list[tuple[tuple[int, int], str]]
    donates: bool
    plans: dict[Any, Any] = field(default_factory=dict)


def new_function(world: World, rng: random.Random, constant: int) -> Function:
    kind = rng.choice(["axpy", "axpy", "tree", "product", "loop", "callback"])
    reference = {"tree": _tree, "product": _product}.get(kind, _axpy)
    fn, replay = _loop if kind == "loop" else reference, rng.choice([None, None, False])
    if kind == "callback":
        xp = rng.choice([np, world.machine.xp])
        add = jaxbridge.callback(xp.add, lambda x, y: x, library=xp.__name__, pure=xp is not np and rng.random() < 0.5)
        fn = functools.partial(_with_callback, add)
    donates = rng.random() < 0.2
    wrapped = jaxbridge.wrap(functools.partial(fn, constant), replay=replay, donate_argnums=1 if donates else ())
    signatures = [(rng.choice(world.shapes), rng.choice(DTYPES)) for _ in range(2)]
    return Function(kind, wrapped, functools.partial(reference, constant), signatures, donates)


def _array(library: Library, values: np.ndarray, rng: random.Random) -> Array:
    """An array or a view with these values. A mutable one holds one less, for a kernel to add just before the call."""
    if library.name == "jax":
        return library.make(values)
    layout = rng.choice(["plain", "plain", "offset", "gaps", "transposed", "reversed"])
    if layout == "offset":
        array = library.make(np.append(values.dtype.type(0), values - 1))[1:].reshape(values.shape)
    elif layout == "gaps":
        array = library.make((values - 1).repeat(2, axis=1))[:, ::2]
    elif layout == "transposed":
        array = library.make(np.ascontiguousarray(values.T - 1)).T
    elif layout == "reversed" and library.name != "torch":
        array = library.make(values[::-1] - 1)[::-1]
    else:
        array = library.make(values - 1)
    return array


@dataclass
class Outcome:
    """Results that have not been looked at yet."""

    story: str
    streams: tuple[Any, ...]
    library: Library
    results: list[Array]
    expected: list[np.ndarray]

    def faults(self, world: World) -> Iterator[str]:
        with world.on(self.streams):
            for result, wanted in zip(self.results, self.expected, strict=True):
                if not isinstance(result, self.library.type):
                    yield f"{self.story}: the result is a {type(result)}"
                elif (got := self.library.read(result)).dtype != wanted.dtype or not np.array_equal(got, wanted):
                    yield f"{self.story}: {got!r} is not {wanted!r}"


def call(world: World, function: Function, rng: random.Random) -> Outcome:
    shape, dtype = rng.choice(function.signatures)
    first = rng.choice(world.libraries)
    libraries, scale = [first, first if rng.random() < 0.7 else rng.choice(world.libraries)], rng.randint(1, 4)
    values = list(np.random.default_rng(rng.getrandbits(32)).integers(-4, 5, (2, *shape), np.int8).astype(dtype))
    streams = tuple(rng.choices(world.streams, k=2)) if world.streams else ()
    target = min(libraries, key=lambda library: (library.name == "jax", library.on_host))
    expected, manner = jax.tree.leaves(function.reference(*values, scale)), rng.choice(["call"] * 6 + ["plan", "grad"])
    with world.on(streams):
        arrays = [_array(library, each, rng) for library, each in zip(libraries, values, strict=True)]
        mutable = [array for array in arrays if not isinstance(array, jax.Array)]
        world.delay(streams, rng)
        for array in mutable:
            array += 1
        if manner == "grad" and function.kind == "axpy" and first.name == "torch" and dtype.startswith("float"):
            x = arrays[0].detach().requires_grad_()
            y = function.wrapped(x, arrays[1], scale)
            target, results = first, [y.detach(), *world.torch.autograd.grad(y, x, y.detach())]
            expected.append(expected[0] * scale)
        elif manner == "plan" and function.kind == "axpy" and target.name != "jax":
            if (shape, dtype) not in function.plans:
                function.plans[shape, dtype] = function.wrapped.plan(*arrays, scale)
            results = [_array(target, values[0], rng)]
            function.plans[shape, dtype].compute(*arrays, scale, out=results[0])
        else:
            manner, results = "call", jax.tree.leaves(function.wrapped(*arrays, scale))
        for array in mutable:
            if rng.random() < 0.5 and not (function.donates and array is arrays[1]):
                array[...] = -77
        if rng.random() < 0.3 and target.name != "jax":
            # The results are dropped while a kernel has yet to read them.
            world.delay(streams, rng)
            results = [result.clone() if target.name == "torch" else result.copy() for result in results]
    story = f"{manner} of {function.kind}, {dtype}{list(shape)}, on {' and '.join(lib.name for lib in libraries)}"
    return Outcome(story, streams, target, results, expected)
