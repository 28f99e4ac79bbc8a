"""cupyx.scipy.ndimage, or SciPy's without a GPU, inside a jitted scan.

Each step denoises an image a little: a median filter, which JAX does not have, and then a pull back towards the data.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.ndimage

import jaxbridge

Array = Any
STEPS, PULL = 20, 0.125


def step(median: Callable[[Array], Array], image: Array, noisy: Array) -> Array:
    smooth = median(image)
    return smooth + PULL * (noisy - smooth)


def main() -> int:
    has_gpu = importlib.util.find_spec("cupy") is not None and jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=["cupy", "numpy"], default="cupy" if has_gpu else "numpy")
    library = parser.parse_args().library
    ndimage = importlib.import_module("cupyx.scipy.ndimage" if library == "cupy" else "scipy.ndimage")

    def median_filter(image: Array, out: Array) -> None:
        ndimage.median_filter(image, size=3, output=out)

    median = jaxbridge.callback(median_filter, lambda image: image, library=library, inplace=True)

    @jax.jit
    def denoise(noisy: Array) -> Array:
        return jax.lax.scan(lambda image, _: (step(median, image, noisy), None), noisy, length=STEPS)[0]

    rows, columns = np.indices((256, 256))
    clean = ((rows // 32 + columns // 32) % 2).astype(np.float32)
    noisy = clean + np.random.default_rng(0).normal(0, 0.4, clean.shape).astype(np.float32)
    denoise(noisy).block_until_ready()
    start = time.perf_counter()
    result = np.asarray(denoise(noisy))
    print(f"{STEPS} steps with {ndimage.__name__}: {1e3 * (time.perf_counter() - start):.1f} ms")

    expected = noisy
    for _ in range(STEPS):
        expected = step(lambda image: scipy.ndimage.median_filter(image, size=3), expected, noisy)
    before, after = (float(np.std(image - clean)) for image in (noisy, result))
    print(f"noise falls from {before:.2f} to {after:.2f}")
    print(f"a plain SciPy loop differs by {abs(result - expected).max():.0e}")
    has_passed = after < before / 2 and np.allclose(result, expected, atol=1e-5)
    print(f"denoising check: {'passed' if has_passed else 'FAILED'}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
