# The call itself: flatten, read each leaf, find the route, run it.

cdef enum:
    ROUTE_LIMIT = 256
    CALLS_PER_COLLECTION = 256

cdef object FOREIGN = _kinds.Role.FOREIGN
cdef object GUEST = _kinds.Role.GUEST
cdef object JAX = _kinds.Role.JAX
cdef object FUNCTION = _kinds.Role.FUNCTION
cdef object TRACER = _kinds.Role.TRACER
cdef object kind_of = _kinds.kind_of
cdef dict kinds = _registry.resolved_types
cdef list generation = _registry.generation


cdef bint all_leaves(tuple args) except -1:
    # A subclass of partial can be a pytree node, and a type without a backend can become one.
    for arg in args:
        kind = kinds.get(type(arg))
        if kind is None or (<tuple>kind)[0] is FUNCTION or (<tuple>kind)[0] is GUEST:
            return False
    return True


cdef class Function:
    """The per-call half of a wrapped function. Its Python subclass supplies the policy methods."""
    cdef dict _routes, _splits

    def __cinit__(self):
        self._routes, self._splits = {}, {}

    def __call__(self, *args, **kwargs):
        cdef list leaves = [], buffers = []
        cdef Route route = self._route(args, kwargs, leaves, buffers)
        if route is None:
            return self._call_transformed(args, kwargs)
        if unsettled:
            self._raise_failures()
        tally.calls += 1
        # Each execution leaves JAX something to free later, and an unchecked one never does that itself.
        if tally.calls % CALLS_PER_COLLECTION == 0:
            jax_collect()
        if retired != NULL:
            drop_retired(NULL)
        cdef bint is_first = True
        while True:
            try:
                if route.fetch is not None:
                    route.fetch(buffers)
                return route.launch(leaves, buffers)
            except Exception as error:
                if not route.retries(error, is_first):
                    raise
            is_first = False

    def _find_route(self, tuple args, dict kwargs, list leaves, list buffers):
        return self._route(args, kwargs, leaves, buffers)

    cdef Route _route(self, tuple args, dict kwargs, list leaves, list buffers):
        """The route for these arguments, or None under a JAX transformation. Fills in the two lists."""
        cdef Route route
        cdef int64_t config_id
        if not started:
            self._start()
        config_id = config_token()
        if config_id == 0:
            return None
        try:
            key = self._read(args, kwargs, config_id, leaves, buffers)
            if key is None:
                return None
            route = self._routes.get(key)
        except Exception as error:
            failure = error
        else:
            if route is None or (route.lifeline is not None and route.lifeline() is None):
                route = self._build_route(args, kwargs, config_id)
                self._routes[key] = route
                if len(self._routes) > ROUTE_LIMIT:
                    self._routes.pop(next(iter(self._routes)), None)
            return route
        # Only now is it worth finding out which argument is at fault.
        try:
            self._diagnose(args, kwargs)
            raise failure
        finally:
            failure = None

    cdef tuple _split(self, tuple args, dict kwargs):
        """The positions and names of this call's static arguments."""
        form = (len(args), *kwargs) if kwargs else len(args)
        split = self._splits.get(form)
        if split is None:
            if len(self._splits) >= ROUTE_LIMIT:
                self._splits.clear()
            split = self._splits[form] = self._find_statics(len(args), tuple(kwargs))
        return <tuple>split

    cdef object _read(self, tuple args, dict kwargs, int64_t config_id, list leaves, list buffers):
        cdef tuple positions, names, kind
        cdef list statics = None, dynamic
        cdef Buffer buffer
        cdef Words words
        cdef int axis
        positions, names = self._split(args, kwargs)
        if positions or names:
            statics = []
        if positions:
            dynamic = list(args)
            for position in positions:
                statics += (type(dynamic[position]), dynamic[position])
                dynamic[position] = None
            args = tuple(dynamic)
        if names:
            kwargs = kwargs.copy()
            for name in names:
                statics += (type(kwargs[name]), kwargs[name])
                kwargs[name] = None
        if kwargs or not all_leaves(args):
            flat, tree = tree_flatten((args, kwargs))
        else:
            flat, tree = args, None
        open_words(&words)
        try:
            push(&words, config_id)
            push(&words, generation[0])
            for leaf in flat:
                kind = <tuple>(kinds.get(type(leaf)) or kind_of(type(leaf)))
                role = kind[0]
                push(&words, kind[1])
                buffer = None
                if role is FOREIGN or role is GUEST:
                    if role is FOREIGN:
                        buffer = describe(leaf, kind[2])
                    else:
                        buffer, backend = self._adopt(leaf)
                        push(&words, token_of(backend))
                    push(&words, buffer.element.token << 8 | buffer.ndim)
                    push(&words, 2 * <int64_t>buffer.device + buffer.is_staged)
                    for axis in range(buffer.ndim):
                        push(&words, buffer.dims[axis])
                elif role is JAX:
                    aval, sharding, committed = jax_read(leaf)
                    push(&words, token_of(aval))
                    push(&words, token_of(sharding) << 1 | <bint>committed)
                elif role is FUNCTION:
                    statics = statics or []
                    statics.append(leaf)
                    continue
                elif role is TRACER:
                    return None
                leaves.append(leaf)
                buffers.append(buffer)
            key = PyBytes_FromStringAndSize(<char*>words.data, words.size * sizeof(int64_t))
        finally:
            close_words(&words)
        if statics is not None:
            return (key, tree, *statics)
        return key if tree is None else (key, tree)
