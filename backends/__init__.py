"""The built-in backends. Each loads when its library is first seen or asked for."""

import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from jaxbridge._base.backend import Backend
from jaxbridge._base.errors import INSTALL_CUDA
from jaxbridge._base.registry import register_backend


def _load(module: str) -> Backend:
    backend: Backend = resolve_name(f"{__name__}.{module}:BACKEND")
    return backend


def _has_torch_compiler() -> bool:
    return "torch._dynamo" in sys.modules


# As torch.compiler.assume_constant_result marks it. Reading sys.modules, the compiler trips over its own imports.
vars(_has_torch_compiler)["_dynamo_marked_constant"] = True


def _trace_with_torch(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if not _has_torch_compiler():
        return NotImplemented
    # torch.compile carries import statements out as it reads them.
    from jaxbridge._backends.torch.internals.dynamo import call_eagerly, is_dynamo_compiling, trace

    return (trace if is_dynamo_compiling() else call_eagerly)(function, args, kwargs)


register_backend("numpy", load=partial(_load, "numpy"))
register_backend("jax", load=partial(_load, "jax"))
register_backend("cupy", load=partial(_load, "cupy.backend"), install=INSTALL_CUDA)
register_backend(
    "torch", load=partial(_load, "torch.backend"), install="install torch 2.10 or later", trace=_trace_with_torch
)
