# Which of a call's arrays may share memory.

cdef struct Span:
    uintptr_t low, high
    Py_ssize_t index


cdef int by_start(const void* a, const void* b) noexcept nogil:
    return ((<Span*>a).low > (<Span*>b).low) - ((<Span*>a).low < (<Span*>b).low)


cpdef bint meet(Buffer a, Buffer b) noexcept:
    """Addresses are unique across the host and all GPUs, and managed memory can be seen from both."""
    cdef uintptr_t a_low, a_high, b_low, b_high
    a_low, a_high = a.span()
    b_low, b_high = b.span()
    return a_low < b_high and b_low < a_high


cpdef set overlapping(list buffers):
    """The indices of those whose range of addresses meets another's; None if there are none. None is skipped."""
    cdef Span* spans = <Span*>zeroed(len(buffers) * sizeof(Span))
    cdef Py_ssize_t index, count = 0, furthest = 0
    cdef set found = None
    cdef Buffer buffer
    try:
        for index in range(len(buffers)):
            buffer = <Buffer>buffers[index]
            if buffer is not None and buffer.nbytes and not buffer.is_staged:
                spans[count].low, spans[count].high = buffer.span()
                spans[count].index = index
                count += 1
        qsort(spans, count, sizeof(Span), by_start)
        for index in range(1, count):
            if spans[index].low < spans[furthest].high:
                found = found or set()
                found.add(spans[index].index)
                found.add(spans[furthest].index)
            if spans[index].high > spans[furthest].high:
                furthest = index
    finally:
        PyMem_Free(spans)
    return found
