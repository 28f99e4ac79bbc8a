"""Process-wide counters."""

from jaxbridge import _memory
from jaxbridge._core import counters

_NAMES = ("calls", "replays", "compiles", "recordings", "copied_bytes", "staged_bytes", "views_created", "cached_views")


def stats() -> dict[str, int]:
    """A snapshot of the counters, which start at zero with the process.

    calls: calls of wrapped functions, outside JAX transformations.
    replays: those of them that launched a recording.
    compiles: programs asked of JAX, which may have had them cached.
    recordings: programs recorded for replay, each of which is compiled once more.
    copied_bytes: bytes copied on an array's own device.
    staged_bytes: bytes moved between devices, or between the host and a device.
    views_created: JAX views made of foreign memory.
    cached_views: views held now.
    pinned_bytes: pinned memory that the pool holds now, results included.
    pinned_allocations: times that the pool has pinned memory.
    """
    pool = _memory.pool()
    pinned = {"pinned_bytes": pool.held_bytes, "pinned_allocations": pool.allocations}
    return {name: getattr(counters, name) for name in _NAMES} | pinned
