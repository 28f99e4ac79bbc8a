# Pointing a CUDA graph's kernels at a call's memory, and launching it.

cdef enum:
    LANE_LIMIT = 16

cdef struct KernelParams:
    uintptr_t function
    unsigned geometry[7]
    void** arguments
    void* extra
    void* kernel
    void* context

cdef struct Patch:
    uint64_t* word
    Py_ssize_t region
    int64_t addend

cdef struct Node:
    uintptr_t handle
    KernelParams params
    Patch* patches
    Py_ssize_t patch_count

cdef struct GraphDriver:
    int (*set_params)(uintptr_t, uintptr_t, KernelParams*) noexcept nogil
    int (*launch)(uintptr_t, uintptr_t) noexcept nogil

# In the order of GraphDriver's fields.
GRAPH_FUNCTIONS = ("cuGraphExecKernelNodeSetParams", "cuGraphLaunch")


@cython.final
@cython.no_gc
cdef class Instance:
    cdef uintptr_t executable
    cdef object owner
    # The address table that its kernels hold now, if `is_bound`.
    cdef int64_t* table
    cdef bint is_bound

    def __dealloc__(self):
        PyMem_Free(self.table)


@cython.final
@cython.no_gc
cdef class Lane:
    """A graph's instances for one stream. Launches of one instance on two streams would wait for each other.

    A loop's results alternate between two addresses, so two instances seldom need changing. They may be the same one.
    """
    cdef Instance latest, earlier
    cdef int64_t stream_key
    cdef Buffer memory
    cdef bint is_busy


@cython.final
@cython.no_gc
cdef class Graph:
    """`nodes` holds a handle, a kernel and its patches for each node that has any.

    `instantiate()` returns an object with the `handle` of a new instance, which lives as long as it does.
    Each lane has two if it `alternates`.
    """
    cdef GraphDriver driver
    cdef Node* nodes
    cdef Py_ssize_t node_count, width
    cdef object instantiate
    cdef list lanes
    cdef bint alternates

    def __cinit__(self, addresses, list nodes, Py_ssize_t width, instantiate, bint alternates):
        for index, name in enumerate(GRAPH_FUNCTIONS):
            (<uintptr_t*>&self.driver)[index] = addresses[name]
        self.width, self.instantiate, self.alternates, self.lanes = width, instantiate, alternates, []
        self.nodes = <Node*>zeroed(len(nodes) * sizeof(Node))
        for handle, kernel, patches in nodes:
            self.node_count += 1
            fill_node(&self.nodes[self.node_count - 1], handle, kernel, patches)

    def __dealloc__(self):
        cdef Py_ssize_t index
        for index in range(self.node_count):
            PyMem_Free(self.nodes[index].patches)
        PyMem_Free(self.nodes)

    cdef Lane hire(self, Stream stream):
        cdef Lane lane
        for lane in self.lanes:
            if lane.stream_key == stream.key and not lane.is_busy:
                lane.is_busy = True
                return lane
        lane = Lane.__new__(Lane)
        lane.latest = self.new_instance()
        lane.earlier = self.new_instance() if self.alternates else lane.latest
        lane.stream_key, lane.is_busy = stream.key, True
        replaced = self.lanes
        self.lanes = [lane, *replaced[:LANE_LIMIT - 1]]
        return lane

    cdef Instance new_instance(self):
        cdef Instance instance = Instance.__new__(Instance)
        instance.table = <int64_t*>zeroed(self.width * sizeof(int64_t))
        instance.owner = self.instantiate()
        instance.executable = instance.owner.handle
        return instance

    cdef int launch(self, Lane lane, int64_t* table, uintptr_t stream) except -1:
        cdef int status
        if not self.holds(lane.latest, table):
            lane.latest, lane.earlier = lane.earlier, lane.latest
            if not self.holds(lane.latest, table):
                self.bind(lane.latest, table)
        with nogil:
            status = self.driver.launch(lane.latest.executable, stream)
        return check(status)

    cdef inline bint holds(self, Instance instance, int64_t* table) noexcept:
        return instance.is_bound and memcmp(instance.table, table, self.width * sizeof(int64_t)) == 0

    cdef int bind(self, Instance instance, int64_t* table) except -1:
        cdef Py_ssize_t index, number
        cdef Node* node
        cdef Patch* patch
        cdef bint has_moved, was_bound = instance.is_bound
        # The driver copies the arguments, so launches in flight keep theirs and all lanes share ours.
        # The GIL is kept, because the driver does not lock a graph.
        instance.is_bound = False
        for index in range(self.node_count):
            node, has_moved = &self.nodes[index], not was_bound
            for number in range(node.patch_count):
                patch = &node.patches[number]
                has_moved |= table[patch.region] != instance.table[patch.region]
                patch.word[0] = <uint64_t>table[patch.region] + patch.addend
            if has_moved:
                check(self.driver.set_params(instance.executable, node.handle, &node.params))
        memcpy(instance.table, table, self.width * sizeof(int64_t))
        instance.is_bound = True
        return 0


cdef void* zeroed(size_t nbytes) except NULL:
    cdef void* block = PyMem_Calloc(nbytes + 1, 1)
    if block == NULL:
        raise MemoryError()
    return block


cdef int fill_node(Node* node, uintptr_t handle, kernel, patches) except -1:
    """One block holds its patches, the table of its arguments, and the arguments."""
    cdef bytes arguments = kernel.arguments
    cdef Py_ssize_t index, position, count = len(kernel.offsets)
    node.patches = <Patch*>zeroed(len(patches) * sizeof(Patch) + (count + 1) * sizeof(void*) + len(arguments))
    node.handle, node.patch_count, node.params.function = handle, len(patches), kernel.function
    node.params.arguments = <void**>(node.patches + node.patch_count)
    cdef char* block = <char*>(node.params.arguments + count)
    memcpy(block, <char*>arguments, len(arguments))
    for index in range(7):
        node.params.geometry[index] = kernel.geometry[index]
    for index in range(count):
        position = kernel.offsets[index]
        node.params.arguments[index] = block + position
    for index, patch in enumerate(patches):
        position = patch.position
        node.patches[index] = Patch(<uint64_t*>(block + position), patch.region, patch.addend)
    return 0
