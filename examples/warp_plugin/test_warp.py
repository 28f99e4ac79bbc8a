"""Run with pytest once this folder is installed."""

import subprocess
import sys

import jax
import numpy as np
import warp as wp

import jaxbridge as jb
from jaxbridge.testing import check_backend


@wp.kernel
def drift(positions: wp.array(dtype=float), velocities: wp.array(dtype=float)):
    positions[wp.tid()] += velocities[wp.tid()]


def test_conformance():
    ran = check_backend(
        "warp", device="cpu", make=lambda x: wp.array(x, device="cpu"), read=wp.array.numpy, skip=["zero_dimensions"]
    )
    assert {"values", "views", "ownership"} <= set(ran)


def test_a_warp_kernel_takes_a_gradient_from_jax():
    energy = jb.wrap(jax.value_and_grad(lambda x: (x**2).sum()), device="cpu")
    positions = wp.array([1.0, 2.0, 3.0], dtype=float, device="cpu")
    value, gradient = energy(positions)
    wp.launch(drift, 3, [positions, gradient], device="cpu")
    assert (value.numpy().tolist(), positions.numpy().tolist()) == ([14], [3, 6, 9])


def test_vectors_gain_an_axis():
    points = wp.array(np.arange(6).reshape(2, 3), dtype=wp.vec3, device="cpu")
    assert jb.wrap(lambda x: x.sum(1), device="cpu")(points).numpy().tolist() == [3, 12]


def test_it_is_found_without_being_imported():
    code = "import sys, jaxbridge; print(jaxbridge.backends()['warp'], 'warp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["None", "False"]
