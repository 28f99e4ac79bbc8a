"""Call JAX-compiled functions on CuPy, NumPy and PyTorch arrays, in place and in stream order."""

from importlib import import_module as _import_module

# The subpackage registers the built-in backends. It goes first so that the function `backends`,
# imported below, takes over its name.
_import_module(f"{__name__}.backends")

from jaxbridge._annotation import annotate  # noqa: E402
from jaxbridge._asarray import asarray  # noqa: E402
from jaxbridge._backend import Backend  # noqa: E402
from jaxbridge._callback.api import callback  # noqa: E402
from jaxbridge._copyto import copyto  # noqa: E402
from jaxbridge._empty import empty  # noqa: E402
from jaxbridge._errors import BridgeError  # noqa: E402
from jaxbridge._failures import synchronize  # noqa: E402
from jaxbridge._from_pointer import from_pointer  # noqa: E402
from jaxbridge._operation import Operation  # noqa: E402
from jaxbridge._plan import Plan  # noqa: E402
from jaxbridge._registry import backends, register_backend  # noqa: E402
from jaxbridge._shards import from_shards, to_shards  # noqa: E402
from jaxbridge._stats import stats  # noqa: E402
from jaxbridge._wrap import wrap  # noqa: E402

__all__ = [
    "Backend",
    "BridgeError",
    "Operation",
    "Plan",
    "annotate",
    "asarray",
    "backends",
    "callback",
    "copyto",
    "empty",
    "from_pointer",
    "from_shards",
    "register_backend",
    "stats",
    "synchronize",
    "to_shards",
    "wrap",
]
