"""The one exception of this package."""


class Obstacle(Exception):
    """Why a program or a call cannot be replayed. Its text completes "it takes dispatch, because ..."."""
