# Cached JAX views of foreign memory. Making one costs more than the rest of a call, and pools hand the
# same addresses back. A view owns nothing and may outlive its memory, so it must never reach the user.

cdef enum:
    VIEW_LIMIT = 2048

# The search for tapes' handles reads live arrays of their dtype, and must leave these views out. By id.
handle_like_views = weakref.WeakValueDictionary()
cdef DTypeInfo HANDLE = dtype_info_of(numpy.dtype(numpy.uint16))
HANDLE_DTYPE = HANDLE.dtype


cpdef object import_view(Buffer buffer, device):
    """A new non-owning JAX view of shareable memory."""
    counts.views_created += 1
    view = jax_view(buffer.with_owner(None), device)
    if buffer.dtype_info is HANDLE:
        handle_like_views[id(view)] = view
    return view


@cython.final
cdef class ViewTable:
    """The views of one shape, dtype and device, by address."""
    cdef dict by_address
    cdef object device
    cdef object __weakref__


@cython.final
@cython.no_gc_clear
cdef class ViewCache:
    """One function's views. The oldest go first."""
    cdef object tables, ages
    cdef Py_ssize_t limit, size

    def __cinit__(self):
        self.tables, self.ages, self.limit = weakref.WeakValueDictionary(), collections.deque(), VIEW_LIMIT

    def __dealloc__(self):
        if not stopped:
            counts.cached_views -= self.size

    def reserve(self, Py_ssize_t arguments):
        """Make room for a call's inputs and for its results as the next call's inputs."""
        self.limit = max(self.limit, 2 * arguments)

    def table(self, shape, dtype, device):
        cdef ViewTable table = ViewTable()
        table.by_address, table.device = {}, device
        return self.tables.setdefault((shape, dtype, device), table)

    cdef object view(self, ViewTable table, Buffer buffer):
        address = <object>buffer.pointer
        view = table.by_address.get(address)
        if view is None:
            view = table.by_address[address] = import_view(buffer, table.device)
            self.ages.append((table, address))
            self.size += 1
            counts.cached_views += 1
            self.shrink(self.limit)
        return view

    cdef int shrink(self, Py_ssize_t size) except -1:
        cdef ViewTable table
        while self.size > size:
            self.size -= 1
            counts.cached_views -= 1
            table, address = self.ages.popleft()
            table.by_address.pop(address, None)
        return 0
