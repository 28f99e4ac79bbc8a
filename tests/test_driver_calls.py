"""Promise 3, seen from the CUDA driver."""

import json
import pathlib

import pytest
from libraries import run_python


@pytest.mark.gpu
def test_a_warm_call_neither_transfers_nor_waits():
    script = pathlib.Path(__file__).with_name("driver_calls.py")
    report = json.loads(run_python(script.read_text(), gpu=True, timeout=90))
    print(report)

    def total(contender, *words):
        return sum(count for name, count in report[contender].items() if any(word in name for word in words))

    assert total("jaxbridge", "LaunchKernel", "GraphLaunch") >= 200
    assert total("jaxbridge", "Memcpy", "Synchronize", "MemAlloc", "MemFree", "MemHost") == 0
    # Two leaves go up together and two results come down, with one wait and no pinning.
    assert (total("small NumPy", "Memcpy"), total("small NumPy", "Synchronize")) == (300, 100)
    assert total("small NumPy", "Alloc", "Free", "Register") == total("large NumPy", "Alloc", "Free", "Register") == 0
    # The counter does see such calls when there are any.
    assert total("through the host", "Memcpy") >= 400
    assert total("through the host", "Synchronize") >= 100
