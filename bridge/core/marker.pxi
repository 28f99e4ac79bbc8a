# The marker: XLA handlers that capture one execution as a CUDA graph. They run without the GIL.
# XLA initialises every operation before it executes any, so the capture begins as the marker, which comes last,
# is initialised. It ends as the marker executes, before XLA records events of its own.

cdef extern from "pythread.h":
    int acquire_within "PyThread_acquire_lock_timed"(PyThread_type_lock lock, long long microseconds, int flag) nogil

cdef extern from "unistd.h":
    int usleep(unsigned microseconds) nogil

cdef enum:
    CAPTURE_RELAXED = 2
    # Time for a thread that has just given up the GIL to get into the driver.
    GRACE_MICROSECONDS = 2000
    # Whatever goes wrong, neither side of the pause waits longer.
    PAUSE_MICROSECONDS = 500000

cdef struct CaptureDriver:
    int (*begin)(uintptr_t, int) noexcept nogil
    int (*end)(uintptr_t, uintptr_t*) noexcept nogil
    int (*address_range)(uintptr_t*, size_t*, uintptr_t) noexcept nogil

# In the order of CaptureDriver's fields.
CAPTURE_FUNCTIONS = ("cuStreamBeginCapture", "cuStreamEndCapture", "cuMemGetAddressRange")

cdef struct Shot:
    CaptureDriver driver
    PyThread_type_lock wanted, paused, finished
    # Set while the capture is open.
    uintptr_t stream
    uintptr_t graph, scratch
    size_t scratch_bytes
    int status
    bint has_begun, has_resumed

cdef Shot* armed = NULL


@cython.final
cdef class Capture:
    """Captures the next execution of a marked program. There may be one at a time."""
    cdef Shot shot

    def __cinit__(self, addresses):
        for index, name in enumerate(CAPTURE_FUNCTIONS):
            (<uintptr_t*>&self.shot.driver)[index] = addresses[name]
        self.shot.wanted, self.shot.paused, self.shot.finished = held_lock(), held_lock(), held_lock()

    def __dealloc__(self):
        PyThread_free_lock(self.shot.wanted)
        PyThread_free_lock(self.shot.paused)
        PyThread_free_lock(self.shot.finished)

    def arm(self):
        global armed
        armed = &self.shot

    def pause_python(self):
        """Hold the GIL while the capture, which another thread makes, is open.

        Waiting for the whole device fails while any stream captures, so other threads must not get to try.
        A callback in the program needs the GIL, and ends the pause.
        """
        with nogil:
            PyThread_acquire_lock(self.shot.wanted, WAIT_LOCK)
        if self.shot.has_begun:
            usleep(GRACE_MICROSECONDS)
            PyThread_release_lock(self.shot.paused)
            acquire_within(self.shot.finished, PAUSE_MICROSECONDS, 0)

    def wake(self):
        """The execution is over, and may never have reached the marker."""
        if not self.shot.has_begun:
            PyThread_release_lock(self.shot.wanted)

    def close(self):
        """End the capture of an execution that failed on its way to the marker."""
        if self.shot.stream:
            self.shot.status = self.shot.driver.end(self.shot.stream, &self.shot.graph) or -1
            self.shot.stream = 0

    def disarm(self):
        """The driver's status, the graph or 0, and the address and size of XLA's scratch buffer."""
        global armed
        armed = NULL
        self.close()
        return self.shot.status, self.shot.graph, self.shot.scratch, self.shot.scratch_bytes


cdef PyThread_type_lock held_lock() except NULL:
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if lock == NULL:
        raise MemoryError()
    PyThread_acquire_lock(lock, WAIT_LOCK)
    return lock


cdef void end_pause(uintptr_t stream) noexcept nogil:
    """Let Python go on, if it has been paused for a capture of this stream."""
    cdef Shot* shot = armed
    if shot != NULL and shot.stream == stream and not shot.has_resumed:
        shot.has_resumed = True
        PyThread_release_lock(shot.finished)


cdef void* begin_capture(FfiFrame* frame) noexcept nogil:
    cdef Shot* shot = armed
    cdef FfiQuery query
    if answers_query(frame, 0) or shot == NULL or shot.has_begun:
        return NULL
    query = FfiQuery(sizeof(FfiQuery), NULL, frame.context, 0)
    cdef void* error = frame.api.get_stream(&query)
    if error == NULL:
        shot.has_begun = True
        PyThread_release_lock(shot.wanted)
        acquire_within(shot.paused, PAUSE_MICROSECONDS, 0)
        shot.status = shot.driver.begin(query.answer, CAPTURE_RELAXED)
        shot.stream = 0 if shot.status else query.answer
    return error


cdef void* end_capture(FfiFrame* frame) noexcept nogil:
    cdef Shot* shot = armed
    if answers_query(frame, 0) or shot == NULL:
        return NULL
    if shot.stream:
        shot.status = shot.driver.end(shot.stream, &shot.graph) or shot.driver.address_range(
            &shot.scratch, &shot.scratch_bytes, frame.results.items[frame.results.count - 1].data
        )
        end_pause(shot.stream)
        shot.stream = 0
    return NULL


def marker_handlers():
    return {
        "initialize": new_capsule(<void*>begin_capture, NULL, NULL),
        "execute": new_capsule(<void*>end_capture, NULL, NULL),
    }
