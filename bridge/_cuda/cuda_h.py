"""The structs, enums and constants of cuda.h, as cuda-bindings defines them. It is imported when one is first used."""

import functools
from types import ModuleType
from typing import Any

from jaxbridge._base.errors import INSTALL_CUDA, BridgeImportError


@functools.cache
def bindings() -> ModuleType:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise BridgeImportError(f"CUDA memory needs the cuda-bindings package ({error}); {INSTALL_CUDA}.") from error
    module: ModuleType = driver
    return module


def __getattr__(name: str) -> Any:
    # Tools ask modules for attributes such as __path__, which must not import anything.
    if not name.startswith("CU"):
        raise AttributeError(name)
    value = globals()[name] = getattr(bindings(), name)
    return value
