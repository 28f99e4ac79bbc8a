"""Where a call runs, and in which library and place its results are made."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxbridge._base import registry
from jaxbridge._base.backend import HOST, Backend, ProtocolBackend, as_target, is_jax
from jaxbridge._base.errors import BridgeValueError, error_context
from jaxbridge._base.leaf_types import Role
from jaxbridge._jax import devices
from jaxbridge._jax.devices import Device, nearest_location
from jaxbridge._program import prefix
from jaxbridge._program.arguments import Argument
from jaxbridge._program.options import Options


@dataclass(frozen=True)
class Placement:
    device: Device
    pinned_by: str | None
    """What decided, if it was not JAX's default."""


@dataclass(frozen=True)
class Target:
    """Where results are made. `others` holds, by position, those that `to=` sends elsewhere."""

    backend: Backend
    location: int
    others: "Mapping[int, Target]" = field(default_factory=dict, hash=False)

    def of(self, index: int) -> "Target":
        return self.others.get(index, self)


def place(arguments: Sequence[Argument], options: Options) -> Placement:
    # The first argument on each device. Arrays sharded over several are left to JAX.
    claims: dict[Device, Argument] = {}
    for argument in arguments:
        if (device := _claim(argument)) is not None:
            claims.setdefault(devices.on_current_client(device), argument)
    # Host data can be sent to an accelerator; the reverse would have to be asked for.
    claims = {device: a for device, a in claims.items() if device.platform != "cpu"} or claims
    if options.device is not None:
        nearby_gpu = next((at for at in map(devices.location_of, claims) if at != HOST), None)
        named = devices.resolve(options.device, nearby_gpu)
        return Placement(devices.on_current_client(named), f"device={options.device!r}")
    if not claims:
        return Placement(devices.default_device(), None)
    (device, first), *others = claims.items()
    if others:
        other_device, other = others[0]
        raise BridgeValueError(
            f"{other.subject}: it is on {other_device}, but {first.path} is on {device}. "
            "Move one of them, or say where to run with device=."
        )
    return Placement(device, f"argument {first.path}")


def _claim(argument: Argument) -> Device | None:
    if argument.location is not None and argument.location != HOST:
        with error_context(argument.subject):
            return devices.cuda_device(argument.location)
    if argument.sharding is not None and len(argument.sharding.device_set) == 1:
        (device,) = argument.sharding.device_set
        if argument.committed or device.platform != "cpu":
            return device
    return None


def targets_by_prefix(
    function: str,
    arguments: Sequence[Argument],
    to: object,
    device: Device,
    results: object,
    usual: Target,
    given: Sequence[object] = (),
) -> Target:
    """`usual` is for the results that `to` leaves open, and for those that are `given` an array to write to."""
    names = prefix.libraries(function, to, results)
    named = {name: choose_target(arguments, name, device) if name else usual for name in set(names)}
    targets = [usual if any(given[index : index + 1]) else named[name] for index, name in enumerate(names)]
    # The core hands results to one library. The others leave XLA as JAX arrays.
    counts = Counter(target for target in targets if not is_jax(target.backend))
    main = usual if any(given) else max(counts, key=counts.__getitem__, default=Target(registry.by_name("jax"), HOST))
    return replace(main, others={index: target for index, target in enumerate(targets) if target != main})


def choose_target(arguments: Sequence[Argument], library: str | None, device: Device) -> Target:
    here = devices.location_of(device)
    if library is not None:
        backend = registry.by_name(library)
        own = next((a for a in arguments if a.backend is backend), None)
        backend = as_target(backend, own is not None and own.is_staged)
        return Target(backend, nearest_location(backend, here))
    arrays = [a for a in arguments if a.backend is not None]
    # A NumPy scalar, such as a step size, should not pull JAX arrays' results to the host.
    arrays = [a for a in arrays if not a.is_numpy_scalar] or arrays
    foreign = [a for a in arrays if a.role is Role.FOREIGN]
    if not foreign:
        return Target(registry.by_name("jax"), HOST)
    model = min(foreign, key=lambda a: (a.location != here, _library_like(a) is None))
    return target_like(model, model.location if here is None or HOST in (here, model.location) else here)


def target_like(model: Argument, location: int | None) -> Target:
    backend = _library_like(model) or registry.by_name("numpy" if model.location == HOST else "jax")
    return Target(backend, nearest_location(backend, location))


def _library_like(argument: Argument) -> Backend | None:
    backend = argument.library
    return backend.results if isinstance(backend, ProtocolBackend) else as_target(backend, argument.is_staged)
