"""pack and unpack, each of which is one call of a wrapped function."""

import functools
from typing import Any

import jax

from jaxbridge._base import registry
from jaxbridge._base.errors import error_context
from jaxbridge._program import packing, trees
from jaxbridge._program.options import Options
from jaxbridge._program.packing import Packed
from jaxbridge._program.source import Source
from jaxbridge._wrap import Wrapped


def pack(tree: object, *, to: str | None = None) -> Packed:
    """A copy of a pytree's many arrays, held as a few. A call with it costs about as much as a call with those few.

    Small arrays of one dtype are joined, and large ones stay apart. Leaves that are not arrays, Python numbers among
    them, are static: another value means another compilation. Torch's gradients pass through.

    Args:
        to: The backend that holds the arrays. By default, that of the tree's own.
    """
    packed: Packed = _wrapped("pack", _checked(to))(tree)
    return packed


def unpack(packed: Packed, to: str | None) -> Any:
    return packed.layout.contents.fill(_wrapped("unpack", _checked(to))(packed))


def _checked(to: str | None) -> str | None:
    with error_context(f"to={to!r}"):
        return to if to is None else registry.by_name(to).name


@functools.cache
def _wrapped(name: str, to: str | None) -> Wrapped[...]:
    def pack(tree: object) -> Packed:
        return packing.pack_traced(tree)

    def unpack(packed: Packed) -> list[jax.Array]:
        return [leaf for leaf in jax.tree.leaves(packed) if isinstance(leaf, jax.Array)]

    vars(pack)["__jaxbridge_static__"] = trees.is_not_array
    source = Source(pack if name == "pack" else unpack, {})
    source.expects_many_signatures = True
    return Wrapped(source, Options(to))
