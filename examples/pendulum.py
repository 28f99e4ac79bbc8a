"""Train a PyTorch network through a JAX simulator.

The network is given a target state of a damped pendulum, and chooses the push and the torque that reach it.
"""

import argparse
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxbridge

Array = Any
State = tuple[Array, Array]
Simulator = Callable[[Array], Array]
STEPS, STEP_SIZE, DAMPING, BATCH = 40, 0.05, 0.3, 256


def runge_kutta(xp: ModuleType, state: State, torque: Array) -> State:
    def slope(by: float, along: State) -> State:
        angle, speed = (value + by * STEP_SIZE * change for value, change in zip(state, along, strict=True))
        return speed, torque - xp.sin(angle) - DAMPING * speed

    k1 = slope(0, (0, 0))
    k2 = slope(0.5, k1)
    k3 = slope(0.5, k2)
    k4 = slope(1, k3)
    angle, speed = (state[i] + STEP_SIZE / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i]) for i in range(2))
    return angle, speed


@jaxbridge.wrap
def simulate(controls: Array) -> Array:
    push, torque = controls.T
    start = jnp.zeros_like(push), push
    end, _ = jax.lax.scan(lambda state, _: (runge_kutta(jnp, state, torque), None), start, length=STEPS)
    return jnp.stack(end, 1)


def simulate_in_torch(controls: Array) -> Array:
    push, torque = controls.T
    state = torch.zeros_like(push), push
    for _ in range(STEPS):
        state = runge_kutta(torch, state, torque)
    return torch.stack(state, 1)


def loss_of(network: Any, simulator: Simulator, targets: Array) -> Array:
    return (simulator(network(targets)) - targets).square().mean()


def gradient_error(network: Any, targets: Array) -> float:
    """The largest difference between the two simulators' gradients, as a share of the largest gradient."""
    ours, theirs = (
        torch.cat([part.ravel() for part in torch.autograd.grad(loss_of(network, f, targets), network.parameters())])
        for f in (simulate, simulate_in_torch)
    )
    return float((ours - theirs).abs().max() / theirs.abs().max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    torch.manual_seed(0)
    layers = torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)
    network = torch.nn.Sequential(*layers).to(options.device, torch.float64)
    targets = 2 * torch.rand(BATCH, 2, dtype=torch.float64, device=options.device) - 1
    optimiser = torch.optim.Adam(network.parameters(), 0.01)

    errors, losses, start = [gradient_error(network, targets)], [], time.perf_counter()
    for step in range(options.steps + 1):
        loss = loss_of(network, simulate, targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 50 == 0 or step == options.steps:
            losses.append(loss.item())
            print(f"step {step:4}: loss {losses[-1]:.2e}")
    print(f"{time.perf_counter() - start:.2f} s on {options.device}")
    errors.append(gradient_error(network, targets))
    print(f"gradients differ from pure torch by {errors[0]:.0e} before training and {errors[1]:.0e} after")
    has_passed = losses[-1] < losses[0] / 100 and max(errors) < 1e-9
    print(f"training check: {'passed' if has_passed else 'FAILED'}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
