"""JAXBRIDGE_REPLAY=check: every replay is compared with dispatch."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.random import key_data

from jaxbridge import _core, _dtypes, _trees
from jaxbridge._asarray import asarray
from jaxbridge._dispatch import DispatchRoute
from jaxbridge._errors import BridgeCaptureError, BridgeExecutionError
from jaxbridge._replay.route import ReplayRoute

_finfo: Any = jnp.finfo


class CheckedRoute(_core.Route):
    """`reference` must change no input."""

    def __init__(self, replay: ReplayRoute, reference: DispatchRoute) -> None:
        self.replay, self._reference, self.retries = replay, reference, replay.retries
        self.stand_before(replay)

    def run(self, leaves: list[Any], buffers: list[Any]) -> Any:
        count = len(self._reference.arguments)
        try:
            expected = self._reference.call(leaves[:count], buffers[:count]) if self.replay.decide() else None
        except BridgeCaptureError:
            # Nothing runs during a capture, so there is nothing to compare.
            expected = None
        result = self.replay.call(leaves, buffers)
        if expected is not None:
            for index, pair in enumerate(zip(*(_trees.outline(tree)[1] for tree in (result, expected)), strict=True)):
                if (difference := compare(*map(_on_host, pair))) is not None:
                    raise BridgeExecutionError(
                        f"{self._reference.name}: result {index} of its replay differs from dispatch's: {difference}. "
                        "Wrap it with replay=False, and report this."
                    )
        return result


def _on_host(array: Any) -> np.ndarray:
    is_key = hasattr(array, "sharding") and not _dtypes.is_numeric(array.dtype)
    return np.asarray(asarray(key_data(array) if is_key else array, to="numpy"))


def compare(got: np.ndarray, expected: np.ndarray) -> str | None:
    """The first difference. Floats may differ by rounding, because a GPU does not fix the order of every sum."""
    if got.tobytes() == expected.tobytes():
        return None
    if expected.dtype.kind in "biu":
        wrong = got != expected
    else:
        wide_got, wide = got.astype(np.complex128), expected.astype(np.complex128)
        scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        tolerance = float(_finfo(expected.dtype).eps) ** 0.5 * scale
        wrong = ~np.isclose(wide_got, wide, rtol=0, atol=tolerance, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{got[first]} for {expected[first]} at {list(first)}, and {wrong.sum():,} of {wrong.size:,} in all"
