# Ordering between the caller's CUDA streams and XLA's compute stream. The host waits only for a stream
# that nobody will name.

cdef extern from *:
    """
    static long thread_serial(void) {
        static long issued;
        static _Thread_local long serial;
        return serial ? serial : (serial = ++issued);
    }
    """
    long thread_serial()

cdef enum:
    DEFERRED_LIMIT = 256
    DEFERRED_BYTES_LIMIT = 4 << 20

cdef inline bint is_same_source(known, source) except -1:
    return known is source or (type(source) is int and type(known) is int and known == source)


@cython.final
@cython.no_gc
cdef class Stream:
    """A caller's stream. It holds the library's stream object, so the handle stays valid. None is unknown."""
    cdef object source
    # The handle, except that each thread's per-thread stream gets a negative number of its own. 0 if unknown.
    cdef int64_t key

    def __init__(self, source):
        cdef int64_t handle
        self.source = source
        if source is not None:
            handle = source.__cuda_stream__()[1] if hasattr(source, "__cuda_stream__") else index_of(source)
            if handle < 0:
                raise ValueError(f"{handle} is no stream handle")
            self.key = -thread_serial() if handle == PER_THREAD_STREAM else handle or LEGACY_STREAM

    cpdef bint is_known(self) noexcept:
        return self.key != 0

    cdef object for_export(self):
        """What makes this stream wait for a JAX array. None makes the host wait."""
        return self.handle() if self.key else None

    cpdef uintptr_t handle(self) noexcept:
        """How this thread names the stream."""
        if self.key > 0:
            return self.key
        if self.key == 0:
            return UNKNOWN_STREAM
        # Another thread's stream has no name here, but the legacy stream is ordered with it both ways.
        return PER_THREAD_STREAM if self.key == -thread_serial() else LEGACY_STREAM


@cython.final
@cython.no_gc
cdef class DeferredFrees:
    """Released results that one stream may still be reading."""
    cdef Stream stream
    cdef list arrays
    cdef int64_t nbytes


@cython.final
cdef class Gpu(Context):
    """XLA's stream on one GPU, beside the libraries'. `find_xla_stream` gives its handle, or 0 to make the host wait.

    `new_stream` makes a non-blocking stream, which staging needs only where XLA's is unknown.
    """
    cdef readonly int64_t deferred_count, deferred_bytes
    cdef uintptr_t xla_stream
    cdef object find_xla_stream, new_stream
    cdef list spare_staging
    cdef dict deferred_frees
    cdef Stream recent_stream, own_stream

    def __init__(self, int ordinal, uintptr_t context, addresses, cu, find_xla_stream, new_stream):
        Context.__init__(self, ordinal, context, addresses, cu)
        self.find_xla_stream, self.new_stream = find_xla_stream, new_stream
        self.spare_staging, self.deferred_frees = [], {}

    cpdef bint is_capturing(self, Stream stream) except -1:
        return stream.key != 0 and self.captures(stream.handle())

    cdef Stream stream_of(self, backend):
        cdef Stream stream = self.recent_stream
        hook = backend.current_stream
        try:
            source = None if hook is None else hook(self.ordinal)
            # A per-thread stream is one object on every thread, so it is looked at anew.
            if stream is None or stream.key < 0 or not is_same_source(stream.source, source):
                stream = Stream(source)
                replaced = self.recent_stream
                self.recent_stream = stream
        except Exception as error:
            raise hook_failure(backend, "current_stream", error) from error
        return stream

    cpdef Stream current_stream(self, backend):
        """The stream to order with. Like the methods below, call it between enter and leave."""
        cdef Stream stream = self.stream_of(backend)
        if self.is_capturing(stream):
            raise BridgeCaptureError(
                f"The current {backend.name} stream is capturing a CUDA graph, which this call cannot join. "
                "Make it before begin_capture or after end_capture."
            )
        return stream

    cpdef uintptr_t compute_stream(self) except? 1:
        find = self.find_xla_stream
        if find is not None:
            self.xla_stream = find()
            self.find_xla_stream = None
        return self.xla_stream

    cpdef Stream staging_stream(self):
        """XLA's own if possible, so that a copy and the program beside it need no event between them."""
        cdef Stream stream
        if self.own_stream is None:
            stream = Stream(self.compute_stream() or self.new_stream())
            if self.own_stream is None:
                self.own_stream = stream
        return self.own_stream

    cdef int hold_back_xla(self, Stream stream) except -1:
        cdef uintptr_t handle = stream.handle(), xla = self.compute_stream()
        return self.order(handle, xla) if xla else self.synchronize(handle)

    cpdef int xla_waits_for(self, Stream stream) except -1:
        """Order XLA after `stream`, which also makes the results deferred on it safe to free."""
        cdef DeferredFrees deferred = self.deferred_frees.pop(stream.key, None)
        if deferred is not None:
            self.deferred_count -= len(deferred.arrays)
            self.deferred_bytes -= deferred.nbytes
        return self.hold_back_xla(stream)

    cpdef int waits_for_xla(self, Stream stream) except -1:
        """Order `stream` after all that XLA has enqueued. Where there is a result, exporting it is exact."""
        cdef uintptr_t xla = self.compute_stream()
        return self.order(xla, stream.handle()) if xla else 0

    cdef int defer(self, array, int64_t nbytes, Stream stream) except -1:
        """Keep an exported array until XLA is next ordered after the stream that it went to.

        XLA reuses freed memory at once and knows nothing of other streams. The event of that stream's next call
        covers all the small results that were dropped before it.
        """
        cdef DeferredFrees fresh, deferred = self.deferred_frees.get(stream.key)
        if deferred is None:
            fresh = DeferredFrees.__new__(DeferredFrees)
            fresh.stream, fresh.arrays = stream, []
            deferred = self.deferred_frees.setdefault(stream.key, fresh)
        deferred.arrays.append(array)
        deferred.nbytes += nbytes
        self.deferred_count += 1
        self.deferred_bytes += nbytes
        return 0

    cdef int order_release(self, Stream stream, Stream current, bint may_defer) except -1:
        """For an array that has just been deferred on `stream`. The caller holds it, so it outlasts these waits."""
        cdef uintptr_t previous = self.enter()
        try:
            if current.key != stream.key:
                self.free_deferred(current)
            if not may_defer or self.is_crowded():
                self.free_deferred(stream)
            if self.is_crowded():
                # To wait for an unknown stream is to wait for the device, which would spoil anybody's capture.
                self.free_all_deferred(only_known=True)
        finally:
            self.leave(previous)
        return 0

    def drop_caches(self):
        self.free_all_deferred(only_known=False)
        replaced = self.spare_staging
        self.spare_staging = []

    cdef int free_all_deferred(self, bint only_known) except -1:
        cdef DeferredFrees deferred
        for deferred in list(self.deferred_frees.values()):
            if deferred.stream.key or not only_known:
                self.free_deferred(deferred.stream)
        return 0

    cdef bint is_crowded(self) noexcept:
        return self.deferred_count > DEFERRED_LIMIT or self.deferred_bytes > DEFERRED_BYTES_LIMIT

    cdef int free_deferred(self, Stream stream) except -1:
        # An event from a capturing stream would pull XLA's stream into the capture.
        return 0 if self.is_capturing(stream) else self.xla_waits_for(stream)
