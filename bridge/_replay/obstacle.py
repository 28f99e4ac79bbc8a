"""Why something takes dispatch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from jaxbridge._errors import quoted


class Obstacle(Exception):
    """Why a program or a call cannot be replayed. Its text completes "it takes dispatch, because ..."."""


@contextmanager
def failures_as_obstacles() -> Iterator[None]:
    """Replay only saves time, so nothing that goes wrong in preparing it may fail a call."""
    try:
        yield
    except Obstacle:
        raise
    except Exception as error:
        reason = f"recording it failed ({quoted(error)})"
        logging.getLogger("jaxbridge").warning("A function takes dispatch, because %s.", reason)
        raise Obstacle(reason) from error
