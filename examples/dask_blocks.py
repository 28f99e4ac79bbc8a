"""A wrapped function over the blocks of a Dask array, on a local cluster of two worker processes.

The function is pickled into the tasks. Each worker compiles it once for each shape of block.
"""

import argparse
import sys
from importlib import import_module
from typing import Any

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
from distributed import Client, LocalCluster

import jaxbridge

Array = Any


def counters() -> dict[str, int]:
    return jaxbridge.stats()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=["numpy", "cupy"], default="numpy")
    xp = import_module(parser.parse_args().library)

    @jaxbridge.wrap(device="cpu" if xp is np else None)
    def slopes(block: Array) -> Array:
        return jax.vmap(jax.grad(lambda row: jnp.log1p(row**2).sum()))(block)

    # The last block is shorter, so there are two signatures.
    values = np.random.default_rng(0).standard_normal((4050, 16))
    blocks = dask.array.from_array(values, chunks=(100, 16)).map_blocks(xp.asarray, meta=xp.empty((0, 0)))
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        passed = True
        for shift in range(3):
            result = (blocks + shift).map_blocks(slopes, meta=xp.empty((0, 0))).compute()
            expected = 2 * (values + shift) / (1 + (values + shift) ** 2)
            passed &= np.allclose(jaxbridge.asarray(result, to="numpy"), expected, rtol=1e-12)
        for number, stats in enumerate(client.run(counters).values()):
            print(f"worker {number}: {stats['calls']} calls, {stats['compiles']} compilations")
            passed &= stats["compiles"] <= 2
    print(f"check: {'passed' if passed else 'FAILED'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
