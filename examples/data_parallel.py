"""A data-parallel gradient over several processes: each passes its own rows, and all get the whole gradient.

With no arguments it starts two processes on this machine, with two CPU devices each. On a cluster, start one on each
host with --coordinator, --processes and --rank, and add --gpu to keep the rows in CuPy.
"""

import argparse
import socket
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxbridge

Array = Any
ROWS_PER_DEVICE, FEATURES, STEPS = 64, 8, 20


def loss(w: Array, x: Array, y: Array) -> Array:
    return jnp.mean((jnp.tanh(x @ w) - y) ** 2)


def rows_of(position: int) -> tuple[np.ndarray, np.ndarray]:
    """What one device would read from its own files."""
    x = np.random.default_rng(position).standard_normal((ROWS_PER_DEVICE, FEATURES))
    return x, np.tanh(x @ np.linspace(-1, 1, FEATURES))


def train(gradient: Any, x: Array, y: Array) -> np.ndarray:
    w = np.zeros(FEATURES)
    for _ in range(STEPS):
        w -= 0.5 * gradient(w, x, y)
    return w


def work(coordinator: str, processes: int, rank: int, library: str) -> int:
    if library == "numpy":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(coordinator, processes, rank, coordinator_bind_address=coordinator)
    devices, gradient = jax.devices(), jaxbridge.wrap(jax.grad(loss))
    by_rows = NamedSharding(Mesh(devices, ("rows",)), PartitionSpec("rows"))

    own = {device: rows_of(devices.index(device)) for device in jax.local_devices()}
    x, y = (
        jaxbridge.from_shards({d: jaxbridge.asarray(own[d][i], to=library, device=d) for d in own}, by_rows)
        for i in range(2)
    )
    w = train(gradient, x, y)
    errors = jaxbridge.to_shards(jaxbridge.wrap(lambda w, x, y: jnp.tanh(x @ w) - y, to="jax")(w, x, y), to=library)

    alone = train(gradient, *map(np.concatenate, zip(*map(rows_of, range(len(devices))), strict=True)))
    difference = np.abs(w - alone).max()
    worst = max(float(abs(shard).max()) for shard in errors)
    print(
        f"process {rank}: {len(errors)} of {len(devices)} shards, largest error {worst:.3f}, "
        f"weights within {difference:.0e} of one process's",
        flush=True,
    )
    return int(not difference < 1e-12)


def launch(processes: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, "--coordinator", address, "--processes", str(processes), "--rank"]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(processes)]
    try:
        # The others would wait for one that has failed.
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
    print(f"gradient check: {'FAILED' if any(codes) else 'passed'}")
    return int(any(codes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    if (options.coordinator is None) != (options.rank is None) or (options.gpu and options.rank is None):
        parser.error("--coordinator and --rank go together, and --gpu needs both")
    if options.coordinator is None:
        return launch(options.processes)
    return work(options.coordinator, options.processes, options.rank, "cupy" if options.gpu else "numpy")


if __name__ == "__main__":
    sys.exit(main())
