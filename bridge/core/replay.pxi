# The replay route: give each of a recording's regions an address, and launch it on the caller's stream.

cdef object NO_ROOM = object()
cdef Element BYTE = element_of(numpy.dtype(numpy.uint8))


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Errand:
    """One call's state. Nothing that the caller can see is written until all of its memory has been found."""
    cdef readonly Stream stream
    cdef readonly bint is_captured
    # What must outlive the launch.
    cdef readonly list held
    # Pairs of destination and source, to copy before the launch and after it.
    cdef list before, after
    # Scratch memory that is left, of the caller's or the shuttle's.
    cdef uintptr_t spare, spare_end
    cdef int64_t* table

    cdef inline int hold(self, owner) except -1:
        if self.held is None:
            self.held = []
        self.held.append(owner)
        return 0

    cdef int copy_first(self, Buffer destination, Buffer source) except -1:
        self.before = self.before or []
        self.before.append((destination, source))
        return 0


cdef class Replay(Route):
    """The per-call half of the replay route. Its Python subclass supplies the policy methods.

    Calls take `fallback` until `install` has been called. `consider` is called after `patience` of them,
    and `hurry` as soon as the `watched` backend is on a stream other than the default.
    """
    cdef Route fallback
    cdef public int64_t patience
    cdef public object watched
    cdef object function, unflatten, home, target
    cdef Gpu gpu
    cdef Graph graph
    cdef Ferry ferry
    cdef list inlets, outlets, inbound, other_backends
    # Each is a list of regions with their offsets in one block. A lane keeps its block from call to call.
    cdef list call_regions, lane_regions
    cdef int64_t call_bytes, lane_bytes
    cdef Py_ssize_t storage
    cdef uintptr_t misalignment
    cdef bint reads_jax, writes_callers

    def __init__(self, *, function, Route fallback, Gpu gpu, out_tree, int64_t patience):
        self.function, self.fallback, self.gpu, self.patience = function, fallback, gpu, patience
        self.stand_before(fallback)
        self.unflatten = None if out_tree.num_nodes == out_tree.num_leaves else out_tree.unflatten

    def install(
        self, *, Graph graph, list inlets, list outlets, home, target, list other_backends, Ferry ferry, call_block,
        lane_block, Py_ssize_t storage, uintptr_t alignment,
    ):
        """`home` lends its stream and its allocator; with None, the ferry does. `storage` is a leaf's index or -1."""
        cdef Inlet inlet
        cdef Outlet outlet
        self.inlets, self.outlets, self.home, self.target, self.ferry = inlets, outlets, home, target, ferry
        self.other_backends, self.storage, self.misalignment = other_backends, storage, alignment - 1
        self.call_regions, self.call_bytes = call_block
        self.lane_regions, self.lane_bytes = lane_block
        self.inbound = []
        for inlet in inlets:
            self.reads_jax |= inlet.entry == JAX_ARRAY
        for index, outlet in enumerate(outlets):
            self.writes_callers |= outlet.out >= 0 or outlet.donor is not None
            if outlet.egress == TO_HOST:
                add_inbound(self.inbound, index, outlet.model)
        self.graph = graph

    @property
    def is_installed(self):
        return self.graph is not None

    cdef object launch(self, list leaves, list buffers):
        cdef uintptr_t previous
        cdef Stream stream, other
        cdef list others = None
        cdef bint is_captured
        if self.graph is None and self.watched is not None and self.gpu.stream_of(self.watched).key != LEGACY_STREAM:
            self.hurry()
        if self.graph is None:
            if self.patience == 0:
                self.consider()
            self.patience -= 1
        if self.graph is None:
            try:
                return self.fallback.launch(leaves, buffers)
            except BridgeCaptureError as error:
                self.record_for_capture(error)
        previous = self.gpu.enter()
        try:
            stream = self.gpu.staging_stream() if self.home is None else self.gpu.stream_of(self.home)
            is_captured = self.home is not None and self.gpu.is_capturing(stream)
            if self.other_backends:
                others = [self.gpu.stream_of(backend) for backend in self.other_backends]
                others = [other for other in others if other.key != stream.key]
                for other in others:
                    is_captured |= self.gpu.is_capturing(other)
            if is_captured:
                return self.join_capture(leaves, buffers, stream, others)
            if self.ferry is not None:
                result = self.run_with_ferry(leaves, buffers, stream, others or [])
            else:
                result = self.execute(leaves, buffers, new_errand(stream), others, None)
        finally:
            self.gpu.leave(previous)
        # XLA's pool may have room where the caller's has none.
        return self.fallback.launch(leaves, buffers) if result is NO_ROOM else result

    def run_captured(self, list leaves, list buffers, Stream stream):
        cdef Errand errand = new_errand(stream)
        errand.is_captured, errand.held = True, []
        return self.execute(leaves, buffers, errand, None, None)

    cdef object run_with_ferry(self, list leaves, list buffers, Stream stream, list others):
        cdef Errand errand = new_errand(stream)
        cdef Shuttle shuttle = hire_shuttle(self.gpu)
        try:
            if self.home is not None:
                others.append(shuttle.stream)
            else:
                if shuttle.device_block is None:
                    self.ferry.equip(shuttle)
                errand.spare = shuttle.device_block.pointer + min(self.ferry.outbound_bytes, SHUTTLE_BYTES)
                errand.spare_end = shuttle.device_block.pointer + SHUTTLE_BYTES
            return self.execute(leaves, self.ferry.upload(shuttle, self.gpu, buffers), errand, others, shuttle)
        finally:
            self.ferry.dismiss(shuttle, self.gpu)

    cdef object execute(self, list leaves, list buffers, Errand errand, list others, Shuttle shuttle):
        cdef Words table
        cdef Lane lane = None
        cdef Buffer storage
        cdef list results
        cdef Py_ssize_t index
        if self.storage >= 0:
            storage = <Buffer>buffers[self.storage]
            errand.spare, errand.spare_end = storage.pointer, storage.pointer + storage.nbytes
        open_words(&table)
        try:
            for index in range(self.graph.width):
                push(&table, 0)
            errand.table = table.data
            try:
                if not errand.is_captured:
                    lane = self.graph.hire(errand.stream)
                results = self.find_memory(leaves, buffers, errand, lane)
            except MemoryError:
                if errand.is_captured or not self.may_fall_back():
                    raise
                return NO_ROOM
            except Exception as error:
                self.blame(error, leaves)
                raise
            self.enqueue(errand, lane, others)
        finally:
            close_words(&table)
            if lane is not None:
                lane.is_busy = False
        if self.inbound:
            self.ferry.download(shuttle, self.gpu, self.inbound, results, -1, 0)
        self.deliver(leaves, results, errand)
        return results[0] if self.unflatten is None else self.unflatten(results)

    cdef list find_memory(self, list leaves, list buffers, Errand errand, Lane lane):
        """Fill in the address table. Each result is its array, or its memory if it has none yet."""
        cdef Inlet inlet
        cdef Outlet outlet
        cdef Buffer memory
        cdef set shared = None
        if self.call_regions:
            place(errand, self.call_regions, self.take(errand, self.call_bytes))
        if self.lane_regions:
            if lane is not None and lane.memory is None:
                lane.memory = self.allocate_bytes(self.lane_bytes)
            place(errand, self.lane_regions, self.take(errand, self.lane_bytes) if lane is None else lane.memory.pointer)
        if self.reads_jax:
            buffers = buffers[:]
            for inlet in self.inlets:
                if inlet.entry == JAX_ARRAY:
                    buffers[inlet.index] = self.read_jax(inlet, leaves[inlet.index], errand)
        if self.writes_callers:
            shared = self.find_shared(buffers)
        results = [self.place_result(outlet, leaves, buffers, errand, shared) for outlet in self.outlets]
        for inlet in self.inlets:
            memory = <Buffer>buffers[inlet.index]
            if inlet.entry == NUMBER:
                inlet.write_number(leaves[inlet.index], errand.table + inlet.word)
            elif inlet.entry == BYTES:
                memcpy(errand.table + inlet.word, <void*>memory.pointer, memory.nbytes)
            elif inlet.heir < 0:
                if inlet.must_copy or not self.is_usable(memory):
                    memory = self.copy_input(inlet, leaves, buffers, errand)
                errand.table[inlet.region] = memory.pointer
        return results

    cdef Buffer read_jax(self, Inlet inlet, leaf, Errand errand):
        array = jax_open_key(leaf)[1] if type(leaf) is jax_key_type else leaf
        if not errand.is_captured:
            return inlet.read_jax(array, errand.stream)
        # A capture cannot wait for other work, so the host does.
        cdef Buffer memory = lend(array, None, None, None, False)
        errand.hold(memory)
        return memory

    cdef set find_shared(self, list buffers):
        """A donated array that is its own heir's `out` is counted once."""
        cdef Outlet outlet
        cdef list counted = buffers
        for outlet in self.outlets:
            if is_own_heir(outlet, buffers):
                counted = buffers[:] if counted is buffers else counted
                counted[outlet.out] = None
        return overlapping(counted)

    cdef inline bint is_usable(self, Buffer memory) noexcept:
        return memory.dense and memory.pointer & self.misalignment == 0

    cdef object place_result(self, Outlet outlet, list leaves, list buffers, Errand errand, set shared):
        cdef Inlet donor = outlet.donor
        cdef Buffer memory, final, legacy = None
        cdef bint is_free
        if donor is not None and donor.word < 0:
            legacy = <Buffer>buffers[donor.index]
        is_free = legacy is not None and (shared is None or donor.index not in shared) and not donor.must_copy
        if outlet.out >= 0:
            result, final = leaves[outlet.out], <Buffer>buffers[outlet.out]
            is_free = shared is None or (donor.index if is_own_heir(outlet, buffers) else outlet.out) not in shared
        elif (
            is_free and donor.may_bequeath and self.is_usable(legacy) and not legacy.readonly
            and (result := self.inherit(outlet, leaves[donor.index], legacy)) is not NotImplemented
        ):
            final = legacy
        elif outlet.egress == TO_HOST:
            final = outlet.model.at(self.take(errand, outlet.model.nbytes), self.gpu.ordinal, None)
            result, is_free = final, True
        else:
            final, is_free = allocate_on_current_gpu(outlet.model, self.home), True
            result = final if outlet.egress == KEY else final.owner
            if errand.is_captured:
                errand.hold(final)
        if outlet.region < 0:
            return result
        memory = final
        if not (is_free and self.is_usable(final)):
            memory = outlet.model.at(self.take(errand, final.nbytes), final.device, None)
            errand.after = errand.after or []
            errand.after.append((final, memory))
        if legacy is not None and (memory.pointer != legacy.pointer or not legacy.dense):
            self.permit_copy(donor.index, leaves, buffers, False)
            errand.copy_first(memory, legacy)
        errand.table[outlet.region] = memory.pointer
        return result

    cdef object inherit(self, Outlet outlet, donated, Buffer memory):
        """A result on a donated array's memory, or NotImplemented."""
        cdef Buffer model = outlet.model
        if can_be_result(donated, memory, model, self.home):
            return donated
        if self.home.own_results:
            return NotImplemented
        return make_array(model.at(memory.pointer, memory.device, self.first_donor(memory)), self.home, model)

    cdef Buffer copy_input(self, Inlet inlet, list leaves, list buffers, Errand errand):
        cdef Buffer copy, source = <Buffer>buffers[inlet.index]
        self.permit_copy(inlet.index, leaves, buffers, True)
        copy = None if self.storage >= 0 else self.library_copy(inlet.index, leaves[inlet.index], source)
        if copy is not None and self.is_usable(copy):
            errand.hold(copy)
            return copy
        copy = inlet.model.at(self.take(errand, source.nbytes), source.device, None)
        errand.copy_first(copy, source)
        return copy

    cdef Buffer allocate_bytes(self, int64_t nbytes):
        cdef Buffer model
        if self.home is None:
            return self.allocate_scratch(nbytes + XLA_ALIGNMENT)
        if type(self.home.allocate) is not FieldAllocator:
            model = new_buffer(1, BYTE, 0, self.gpu.ordinal, None)
            model.dims[0] = nbytes + XLA_ALIGNMENT
            return allocate_on_gpu(model, self.home)
        try:
            return (<FieldAllocator>self.home.allocate).block(nbytes + XLA_ALIGNMENT, self.gpu.ordinal)
        except Exception as error:
            raise hook_failure(self.home, "allocate", error) from error

    cdef uintptr_t take(self, Errand errand, int64_t nbytes) except? 1:
        """Scratch memory for this call."""
        cdef uintptr_t start = align_fully(errand.spare)
        cdef Buffer block
        if errand.spare and start + nbytes <= errand.spare_end:
            errand.spare = start + nbytes
            return start
        block = self.allocate_bytes(nbytes)
        errand.hold(block)
        return align_fully(block.pointer)

    cdef int enqueue(self, Errand errand, Lane lane, list others) except -1:
        global latest_launch
        cdef uintptr_t stream = errand.stream.handle()
        cdef Stream other
        cdef Py_ssize_t index
        if others is not None:
            for other in others:
                self.gpu.order(other.handle(), stream)
        try:
            if errand.before is not None:
                self.copy_all(errand.before, errand.stream)
            latest_launch = self.function
            if lane is None:
                self.append_to_capture(errand, [errand.table[index] for index in range(self.graph.width)])
            else:
                self.graph.launch(lane, errand.table, stream)
            tally.replays += 1
            if errand.after is not None:
                self.copy_all(errand.after, errand.stream)
        finally:
            if others is not None:
                for other in others:
                    self.gpu.order(stream, other.handle())
            # XLA reuses a dropped or donated array's memory in its own stream's order.
            if self.reads_jax and lane is not None:
                self.gpu.hold_back_xla(errand.stream)
        return 0

    cdef int copy_all(self, list pairs, Stream stream) except -1:
        cdef Buffer destination, source
        for destination, source in pairs:
            if destination.dense and source.dense:
                self.gpu.copy(destination.pointer, source.pointer, source.nbytes, stream.handle())
            else:
                self.copy_strided(stream, destination, source)
            tally.copied_bytes += source.nbytes
        return 0

    cdef int deliver(self, list leaves, list results, Errand errand) except -1:
        cdef Outlet outlet
        cdef Py_ssize_t index
        for index in range(len(results)):
            outlet = <Outlet>self.outlets[index]
            if outlet.egress == KEY:
                results[index] = outlet.finish(results[index], errand.stream)
            elif outlet.egress == TO_HOST:
                array = make_array(<Buffer>results[index], self.target)
                results[index] = self.rebuild(results[index]) if array is NotImplemented else array
            if outlet.donor is not None and outlet.donor.entry == JAX_ARRAY and not errand.is_captured:
                if not outlet.donor.must_copy:
                    leaves[outlet.donor.index].delete()
        return 0


cdef inline Errand new_errand(Stream stream):
    cdef Errand errand = Errand.__new__(Errand)
    errand.stream = stream
    return errand


cdef int place(Errand errand, list regions, uintptr_t block) except -1:
    cdef Py_ssize_t region
    cdef int64_t offset
    for region, offset in regions:
        errand.table[region] = align_fully(block) + offset
    return 0


cdef inline bint is_own_heir(Outlet outlet, list buffers) noexcept:
    """Whether `out` is the very memory that the program would overwrite with this result."""
    if outlet.out < 0 or outlet.donor is None or outlet.donor.entry != MEMORY:
        return False
    cdef Buffer out = <Buffer>buffers[outlet.out], donated = <Buffer>buffers[outlet.donor.index]
    return out.pointer == donated.pointer and out.dense and donated.dense
