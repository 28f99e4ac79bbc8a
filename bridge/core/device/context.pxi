# The driver calls that every route makes: entering a GPU's primary context, and ordering two of its streams.

cdef enum:
    # DLPack and the CUDA array interface name the default streams by CUDA's handles.
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2

# The first Context takes these from cuda-bindings, since the core builds without CUDA's headers.
cdef int EVENT_DISABLE_TIMING, CAPTURE_RELAXED, ERROR_CAPTURE_IMPLICIT

# Any one of these can set a thread's capture mode.
gpus_started = []

# The handle of a library that does not tell its stream. Its work could be on any.
cdef uintptr_t UNKNOWN_STREAM = <uintptr_t>-2

cdef struct Driver:
    int (*get_context)(uintptr_t*) noexcept nogil
    int (*set_context)(uintptr_t) noexcept nogil
    int (*create_event)(uintptr_t*, unsigned) noexcept nogil
    int (*record_event)(uintptr_t, uintptr_t) noexcept nogil
    int (*wait_event)(uintptr_t, uintptr_t, unsigned) noexcept nogil
    int (*is_capturing)(uintptr_t, int*) noexcept nogil
    int (*synchronize)(uintptr_t) noexcept nogil
    int (*synchronize_all)() noexcept nogil
    int (*copy)(uintptr_t, uintptr_t, size_t, uintptr_t) noexcept nogil
    int (*query)(uintptr_t) noexcept nogil
    int (*get_device)(int*) noexcept nogil
    int (*destroy_event)(uintptr_t) noexcept nogil
    int (*exchange_capture_mode)(int*) noexcept nogil

cdef struct ThreadState:
    int capture_mode
    uintptr_t context

# In the order of Driver's fields.
DRIVER_FUNCTIONS = (
    "cuCtxGetCurrent", "cuCtxSetCurrent", "cuEventCreate", "cuEventRecord", "cuStreamWaitEvent",
    "cuStreamIsCapturing", "cuStreamSynchronize", "cuCtxSynchronize", "cuMemcpyAsync", "cuStreamQuery",
    "cuCtxGetDevice", "cuEventDestroy", "cuThreadExchangeStreamCaptureMode",
)


cdef int check(int status) except -1:
    if status:
        raise BridgeDriverError(f"The CUDA driver returned error {status}.")
    return 0


ctypedef int (*HandleCall)(uintptr_t) noexcept nogil
cdef HandleCall xla_calls[3]
cdef int (*exchange_for_xla)(int*) noexcept nogil

cdef inline int call_relaxed(HandleCall call, uintptr_t handle) noexcept nogil:
    cdef int mode = CAPTURE_RELAXED
    exchange_for_xla(&mode)
    cdef int status = call(handle)
    # A thread that Python does not know is XLA's own, and stays relaxed.
    if PyGILState_GetThisThreadState() != NULL:
        exchange_for_xla(&mode)
    return status

cdef int first_relaxed(uintptr_t handle) noexcept nogil:
    return call_relaxed(xla_calls[0], handle)

cdef int second_relaxed(uintptr_t handle) noexcept nogil:
    return call_relaxed(xla_calls[1], handle)

cdef int third_relaxed(uintptr_t handle) noexcept nogil:
    return call_relaxed(xla_calls[2], handle)


def relaxing_calls(uintptr_t exchange_capture_mode, calls):
    """For each of three driver functions of one handle, return the address of one that calls it in relaxed mode."""
    (<uintptr_t*>&exchange_for_xla)[0] = exchange_capture_mode
    for index in range(3):
        xla_calls[<int>index] = <HandleCall><uintptr_t>calls[index]
    return [<uintptr_t>first_relaxed, <uintptr_t>second_relaxed, <uintptr_t>third_relaxed]


cdef class Context:
    """One GPU's primary context. `addresses` are those of DRIVER_FUNCTIONS, and `cu` has CUDA's enums."""
    cdef readonly int ordinal
    cdef Driver driver
    cdef uintptr_t context
    cdef list spare_events
    cdef ThreadState before_collection
    # The callback may be added in the middle of a collection.
    cdef bint is_collecting

    def __init__(self, int ordinal, uintptr_t context, addresses, cu):
        global EVENT_DISABLE_TIMING, CAPTURE_RELAXED, ERROR_CAPTURE_IMPLICIT
        EVENT_DISABLE_TIMING = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        CAPTURE_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        ERROR_CAPTURE_IMPLICIT = cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        self.ordinal, self.context, self.spare_events = ordinal, context, []
        self.bind(addresses)

    def bind(self, addresses):
        for index, name in enumerate(DRIVER_FUNCTIONS):
            (<uintptr_t*>&self.driver)[index] = addresses[name]

    cpdef uintptr_t enter(self) except? 1:
        """Make this device's primary context current: the default streams' handles mean the current context's."""
        cdef uintptr_t previous = 0
        check(self.driver.get_context(&previous))
        if previous == self.context:
            return previous
        if previous and self.is_current_device():
            self.switch_in_order(self.context)
        else:
            check(self.driver.set_context(self.context))
        return previous

    cpdef int leave(self, uintptr_t previous) except -1:
        # A thread without a context is on device 0 already.
        if previous != self.context and (previous or self.ordinal):
            check(self.driver.set_context(previous))
            if previous and self.is_current_device():
                check(self.driver.set_context(self.context))
                self.switch_in_order(previous)
        return 0

    cdef bint is_current_device(self) except -1:
        cdef int ordinal = -1
        check(self.driver.get_device(&ordinal))
        return ordinal == self.ordinal

    cdef int switch_in_order(self, uintptr_t context) except -1:
        """Make another context of this device current, with its default streams ordered after the current one's.

        A green context has default streams of its own, which a library names by the usual handles.
        """
        cdef uintptr_t event = 0
        cdef int status = 0
        if not self.captures(LEGACY_STREAM):
            check(self.driver.create_event(&event, EVENT_DISABLE_TIMING))
            with nogil:
                status = self.driver.record_event(event, LEGACY_STREAM)
        try:
            check(self.driver.set_context(context) or status)
            if event and not self.captures(LEGACY_STREAM):
                with nogil:
                    status = self.driver.wait_event(LEGACY_STREAM, event, 0)
        finally:
            if event:
                self.driver.destroy_event(event)
        return check(status)

    cdef ThreadState begin_freeing(self) noexcept:
        """As XLA frees, it makes calls that only the relaxed capture mode allows, and its own context current."""
        cdef ThreadState state = ThreadState(CAPTURE_RELAXED, 0)
        self.driver.exchange_capture_mode(&state.capture_mode)
        self.driver.get_context(&state.context)
        return state

    cdef void end_freeing(self, ThreadState state) noexcept:
        cdef uintptr_t context = 0
        self.driver.get_context(&context)
        if state.context and context != state.context:
            self.driver.set_context(state.context)
        self.driver.exchange_capture_mode(&state.capture_mode)

    def relax_collection(self, phase, info):
        """For gc.callbacks: the collector may free programs and results in anybody's capture or green context."""
        if phase == "start" and not stopped:
            self.before_collection, self.is_collecting = self.begin_freeing(), True
        elif self.is_collecting:
            self.end_freeing(self.before_collection)
            self.is_collecting = False

    cdef inline bint captures(self, uintptr_t stream) except -1:
        cdef int capturing = 0
        cdef int status = self.driver.is_capturing(stream, &capturing)
        # A query of the legacy stream gives that error while a blocking stream is capturing.
        if status != ERROR_CAPTURE_IMPLICIT:
            check(status)
        return status != 0 or capturing != 0

    cpdef int copy(self, uintptr_t destination, uintptr_t source, size_t nbytes, uintptr_t stream) except -1:
        cdef int status
        with nogil:
            status = self.driver.copy(destination, source, nbytes, stream)
        return check(status)

    cpdef int synchronize(self, uintptr_t stream=UNKNOWN_STREAM) except -1:
        """Make the host wait for one stream, or for the whole device."""
        cdef int status
        with nogil:
            status = self.driver.synchronize_all() if stream == UNKNOWN_STREAM else self.driver.synchronize(stream)
        return check(status)

    cpdef int order(self, uintptr_t first, uintptr_t second) except -1:
        """Make later work on `second` wait for what is queued on `first` now."""
        cdef uintptr_t event = 0
        cdef int status
        if first == UNKNOWN_STREAM or second == UNKNOWN_STREAM:
            return self.synchronize(first)
        if first == second:
            return 0
        if self.spare_events:
            event = self.spare_events.pop()
        else:
            check(self.driver.create_event(&event, EVENT_DISABLE_TIMING))
        # A full launch queue blocks these, and what it waits for may need the GIL.
        with nogil:
            status = self.driver.record_event(event, first) or self.driver.wait_event(second, event, 0)
        # The wait took a snapshot, so the event is free again.
        self.spare_events.append(event)
        return check(status)
