"""A call adds precision, donation, `copy=` and the core's action to `conversion`'s choice for an argument."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax

from jaxbridge import _core
from jaxbridge._base import dtypes, log
from jaxbridge._base.backend import HOST
from jaxbridge._base.errors import UNRESOLVED, error_context
from jaxbridge._base.leaf_types import Role
from jaxbridge._core import Action, Buffer
from jaxbridge._cuda.gpus import STAGING
from jaxbridge._jax import command_buffers, devices
from jaxbridge._jax.devices import Device
from jaxbridge._memory import allocators
from jaxbridge._program.arguments import Argument
from jaxbridge._program.precision import Precision
from jaxbridge._transfer import conversion, copying, hook_copy
from jaxbridge._transfer.conversion import Transfer
from jaxbridge._transfer.copying import BufferRef

EXPOSED = Transfer("copied", command_buffers.REASON)


class InputPolicy:
    """This is the policy for one argument of one signature.

    `destination` is the sharding that the program reads it in. `device` is set if the program runs on one
    device and may be shown views there. `has_stager` says that the route can carry host arrays to that device.
    `alignment` gives what the program asks of GPU memory, which is slow to find out.
    """

    def __init__(
        self,
        argument: Argument,
        destination: Any,
        device: Device | None,
        precision: Precision,
        copy: bool | None,
        donated: bool,
        has_stager: bool = False,
        alignment: Callable[[], int] = lambda: 1,
    ) -> None:
        self.argument, self.donated, self._alignment = argument, donated, alignment
        self._destination, self._precision = destination, precision
        self._device = device if device is not None and devices.sole_device(destination) == device else None
        self._dtype: Any = None if argument.dtype is None else precision.dtype_for(argument.dtype)
        self.always_copies = copy is True
        self.may_copy = copy is not False or argument.is_numpy_scalar
        self.is_uploaded = (
            has_stager
            and self._device is not None
            and argument.location == HOST
            and argument.nbytes > 0
            and dtypes.crosses_dlpack(argument.dtype)
            and self.may_copy
        )
        self.action, self._fixed = self._decide()
        self._must_copy = self._fixed is not None and not self.is_uploaded
        if argument.is_staged and argument.nbytes:
            # What the hook copies out is private, and aligned unless the backend allocated it.
            self._must_copy = self._dtype != argument.dtype and not self.is_uploaded
            self._fixed = Transfer("staged", f"XLA cannot reach it, so {argument.library.name}'s copy_to_host reads it")
            self.action = Action.CONVERT if self.action == Action.DONATE else self.action
        elif argument.is_resolved and self._fixed is None:
            self._fixed = Transfer("copied", UNRESOLVED)
        if self.is_uploaded:
            # The core carries it without asking.
            self.permit(self.transfer(None))

    def _decide(self) -> tuple[Action, Transfer | None]:
        """Return the action, and the transfer if it does not depend on an array's strides and address."""
        argument = self.argument
        narrowed = (
            Transfer("copied", f"x64=False narrows it to {self._dtype}") if self._dtype != argument.dtype else None
        )
        if argument.role is Role.SCALAR:
            keeps = self._device is not None and not self.donated
            return (Action.SCALAR if keeps else Action.PASS), Transfer("scalar", "a Python number is passed by value")
        if argument.role is Role.REFERENCE:
            return Action.PASS, Transfer("shared", "it is JAX's own")
        if argument.role is Role.JAX:
            transfer = narrowed if conversion.is_in_place(argument.sharding, self._destination) else self._staging()
            if transfer is None and self.donated and self.always_copies:
                transfer = Transfer("copied", "copy=True")
            return (Action.CONVERT, transfer) if transfer else (Action.PASS, Transfer("shared", "it is JAX's own"))
        if argument.nbytes == 0:
            return Action.CONVERT, Transfer("shared", "it is empty")
        transfer = conversion.transfer_into(self._destination, argument.location, argument.dtype)
        if transfer is not None and transfer.mode == "staged":
            # A result may take over what is donated, and must not lie in the staging buffers.
            return Action.VIEW if self.is_uploaded and not self.donated else Action.CONVERT, self._staging()
        if transfer is not None or self._device is None:
            return Action.CONVERT, transfer or Transfer("copied", "JAX must own the arrays of this call")
        if narrowed and argument.location != HOST:
            return Action.CONVERT, narrowed
        forced = narrowed or (Transfer("copied", "copy=True") if self.always_copies else None)
        return (Action.DONATE if self.donated else Action.VIEW), forced

    def _staging(self) -> Transfer:
        return Transfer("staged", f"the call runs on {devices.names(self._destination.device_set)}")

    def transfer(self, buffer: Buffer | None) -> Transfer:
        if self._fixed is not None:
            return self._fixed
        assert buffer is not None
        if (reason := conversion.why_not_viewable(buffer)) is not None:
            return Transfer("copied", reason)
        if buffer.device != HOST and buffer.pointer % _core.FULL_ALIGNMENT and buffer.pointer % self._alignment():
            return Transfer("copied", f"its address is not a multiple of {self._alignment()}, as cuDNN needs")
        return Transfer("shared", "it is donated, so XLA may overwrite it" if self.donated else "XLA reads it in place")

    def dispatch_input(self, views: _core.ViewCache) -> _core.DispatchInput:
        if self.action == Action.VIEW:
            table = views.table(self.argument.shape, self._dtype, self._device)
            return _core.DispatchInput(self.action, self.copy, table, self._must_copy)
        if self.argument.role is Role.FOREIGN and self.argument.nbytes == 0 and self._device is not None:
            if not self.donated:
                return _core.DispatchInput(Action.EMPTY, self.convert)
            if devices.location_of(self._device) == HOST and dtypes.crosses_dlpack(self._dtype):
                # JAX deletes it each time, and a view is the quickest array to make.
                empty, device = allocators.host_buffer(self.argument.shape, self._dtype, None), self._device
                return _core.DispatchInput(self.action, lambda leaf, buffer: _core.borrow_view(empty, device))
        return _core.DispatchInput(self.action, self._keep_number if self.action == Action.SCALAR else self.convert)

    @property
    def is_plain_jax_array(self) -> bool:
        """This is true if the signature leaves nothing but the array's layout for JAX to check."""
        if self.action != Action.PASS or self.argument.role is not Role.JAX or self._device is None or self.donated:
            return False
        is_plain = dtypes.is_numeric(self._dtype) and dtypes.crosses_dlpack(self._dtype)
        return is_plain and devices.location_of(self._device) is not None

    def layout_on(self, ordinal: int) -> Buffer:
        """Return the argument's layout once it has been uploaded."""
        return allocators.contiguous_buffer(1, self.argument.shape, self._dtype, ordinal, None)

    def request(self, buffer: Buffer) -> hook_copy.Request:
        with error_context(self.argument.subject):
            self.permit(self.transfer(buffer))
        return hook_copy.request(self.argument.subject, BufferRef(buffer, self.argument.library), self.is_uploaded)

    def accept_resolved(self, buffer: Buffer) -> None:
        with error_context(self.argument.subject):
            self.permit(self.transfer(buffer))
        _core.counters.copied_bytes += buffer.nbytes

    def copy(self, leaf: object, buffer: Buffer, transfer: Transfer | None = None) -> Buffer:
        """Return a private copy that XLA can view."""
        with error_context(self.argument.subject):
            self.permit(transfer or self.transfer(buffer))
            return copying.contiguous(leaf, buffer, self.argument.library, self._dtype)

    def convert(self, leaf: Any, buffer: Buffer | None, transfer: Transfer | None = None) -> Any:
        """Return a JAX array that the program can take, and that shares no foreign memory."""
        transfer = transfer or self.transfer(buffer)
        with error_context(self.argument.subject):
            self.permit(transfer)
            if buffer is not None:
                backend = STAGING if self.is_uploaded else self.argument.library
                source = BufferRef(buffer, backend)
                return conversion.into_jax(self.argument.subject, leaf, source, self._destination, True, self._dtype)
            # JAX deletes a donated array, and a second name for its memory would hide that from the caller.
            must_copy = self.donated or transfer.mode == "copied"
            return conversion.within_jax(leaf, self._destination, must_copy or None, self._dtype)

    def permit(self, transfer: Transfer) -> None:
        if transfer.mode in ("copied", "staged"):
            if not self.may_copy:
                raise conversion.copy_refused(transfer.reason)
            if log.is_heard() and not (self.always_copies or self.argument.is_numpy_scalar):
                log.note(f"{self.argument.subject} is {transfer.mode}, because {transfer.reason}.")

    def _keep_number(self, number: complex, buffer: None) -> Any:
        """Put a number on the device, or return None for an integer too large to send, which the call reports."""
        with self._precision.scope(), suppress(OverflowError):
            return jax.device_put(number, self._destination)
        return None


def fetcher(policies: Sequence[InputPolicy]) -> Callable[[list[Any]], None] | None:
    """Return a function that fetches a call's staged buffers and permits its resolved ones, if it has any."""
    staged = [(index, policy) for index, policy in enumerate(policies) if policy.argument.is_staged]
    resolved = [(index, policy) for index, policy in enumerate(policies) if policy.argument.is_resolved]

    def fetch(buffers: list[Any]) -> None:
        for index, policy in resolved:
            policy.accept_resolved(buffers[index])
        requests = {index: policy.request(buffers[index]) for index, policy in staged if buffers[index].is_staged}
        hook_copy.receive(list(requests.values()))
        for index, request in requests.items():
            buffers[index] = request.host_side

    return fetch if staged or resolved else None
