"""A PyTorch module under jax.grad. JAX holds its parameters, and trains them in one jitted scan."""

import argparse
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxbridge

Array = Any
Parameters = dict[str, Array]
STEPS, RATE, MOMENTUM = 400, 0.05, 0.9


def main() -> int:
    has_gpu = torch.cuda.is_available() and jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if has_gpu else "cpu")
    device = parser.parse_args().device
    jax.config.update("jax_default_device", jax.devices(device)[0])

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(device)

    def forward(parameters: Parameters, x: Array) -> Array:
        return torch.func.functional_call(network, parameters, x)

    # The results' shapes and the gradient both come from torch.
    predict = jaxbridge.callback(forward, library="torch")
    x = jnp.linspace(-3, 3, 128)[:, None]

    def loss(parameters: Parameters) -> Array:
        return jnp.mean((predict(parameters, x) - jnp.sin(x)) ** 2)

    def step(state: tuple[Parameters, Parameters], _: None) -> tuple[tuple[Parameters, Parameters], Array]:
        parameters, velocity = state
        value, gradient = jax.value_and_grad(loss)(parameters)
        velocity = jax.tree.map(lambda v, g: MOMENTUM * v - RATE * g, velocity, gradient)
        return (jax.tree.map(jnp.add, parameters, velocity), velocity), value

    @jax.jit
    def train(parameters: Parameters) -> Array:
        return jax.lax.scan(step, (parameters, jax.tree.map(jnp.zeros_like, parameters)), length=STEPS)[1]

    initial = {name: jaxbridge.asarray(value.detach(), to="jax") for name, value in network.named_parameters()}
    gradient, losses = jax.block_until_ready((jax.grad(loss)(initial), train(initial)))
    print(f"in {STEPS} steps on {device} the loss falls from {losses[0]:.1e} to {losses[-1]:.1e}")

    own = jaxbridge.asarray(x, to="torch")
    ((network(own) - own.sin()) ** 2).mean().backward()
    error = max(np.abs(gradient[name] - value.grad.cpu().numpy()).max() for name, value in network.named_parameters())
    print(f"the first gradient differs from pure torch by {error:.0e}")
    has_passed = losses[-1] < losses[0] / 100 and error < 1e-5
    print(f"training check: {'passed' if has_passed else 'FAILED'}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
