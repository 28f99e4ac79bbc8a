"""What the compiled core asks of both a wrapped function and a plan."""

from jaxbridge import _pending, _protocols, _runtime
from jaxbridge._routing import Router
from jaxbridge._source import Statics


class Caller:
    _start = staticmethod(_runtime.start)
    _adopt = staticmethod(_protocols.adopt)
    _raise_failures = staticmethod(_pending.raise_failures)

    def __init__(self, router: Router) -> None:
        self._router, self._has_no_statics = router, not router.source.may_have_statics
        # Results that are asked for in another library leave the arguments' differentiation behind.
        self._interceptor: object = router.options.to

    def _find_statics(self, count: int, keywords: tuple[str, ...]) -> Statics:
        return self._router.source.statics(count, keywords)
