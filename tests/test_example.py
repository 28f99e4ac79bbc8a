import os
import pathlib
import re
import subprocess
import sys

import pytest
from libraries import run_python
from tensors import needs_torch

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_the_sampler_finds_the_posterior(library, route):
    command = [sys.executable, ROOT / "examples" / "mala.py", "--library", library, "--steps", "300"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "posterior check: passed" in done.stdout
    assert ("as one graph" in done.stdout) == (library == "cupy" and route != "dispatch")


@needs_torch
def test_training_through_a_simulator(device):
    command = [sys.executable, ROOT / "examples" / "pendulum.py", "--device", device]
    env = os.environ | ({"JAX_PLATFORMS": "cpu"} if device == "cpu" else {})
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert (done.returncode, "training check: passed" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.route("default")
@pytest.mark.parametrize(
    "command",
    [
        "ndimage_scan.py --library numpy",
        pytest.param("ndimage_scan.py --library cupy", marks=pytest.mark.gpu),
        pytest.param("raw_kernel.py", marks=pytest.mark.gpu),
        pytest.param("torch_module.py --device cpu", marks=needs_torch),
        pytest.param("torch_module.py --device cuda", marks=[needs_torch, pytest.mark.gpu]),
        "minimize.py --rounds 1",
        "conjugate_gradient.py --library numpy --rounds 1",
        pytest.param("conjugate_gradient.py --library cupy --rounds 3", marks=pytest.mark.gpu),
        "data_parallel.py",
        "dask_blocks.py",
        pytest.param("dask_blocks.py --library cupy", marks=pytest.mark.gpu),
    ],
)
def test_an_example_passes_its_own_check(command):
    script, *options = command.split()
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / script, *options], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, "check: passed" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.parametrize("page", ["writing-a-backend", "callbacks", pytest.param("pytorch", marks=needs_torch)])
def test_a_page_prints_what_it_says(page):
    tutorial = (ROOT / "docs" / f"{page}.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", tutorial, re.DOTALL)
    promised = re.findall(r"print\(.*\)  # (.*)", tutorial)
    assert len(promised) >= 3
    assert run_python("\n".join(blocks)).splitlines() == promised


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_the_readme_example(library):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = run_python(code.replace("import cupy as xp", f"import {library} as xp"), gpu=library == "cupy")
    assert printed == f"<class '{library}.ndarray'> [0. 2. 4. 6.]"
