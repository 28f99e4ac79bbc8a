"""The two ways in which a launch gives the driver its arguments."""

import ctypes
from ctypes import addressof, c_size_t, c_uint64

import pytest

from jaxbridge._recording.captured_graph import _argument_addresses
from jaxbridge._recording.cuda_graph import KernelParams
from jaxbridge._recording.errors import NotReplayableError

PLACES, BUFFER = [(0, 4), (8, 16)], 0x1000
ENOUGH, TOO_FEW = c_size_t(24), c_size_t(23)


def test_a_table():
    table = (c_uint64 * 2)(700, 300)
    assert _argument_addresses(KernelParams(arguments=ctypes.cast(table, ctypes.POINTER(c_uint64))), PLACES) == [
        700,
        300,
    ]


@pytest.mark.parametrize(
    "options",
    [(1, BUFFER, 2, addressof(ENOUGH)), (2, addressof(ENOUGH), 1, BUFFER)],
    ids=["pointer first", "size first"],
)
def test_one_buffer(options):
    extra = (c_uint64 * 5)(*options)
    assert _argument_addresses(KernelParams(extra=addressof(extra)), PLACES) == [BUFFER, BUFFER + 8]


@pytest.mark.parametrize(
    "options",
    [None, (1, BUFFER), (1, BUFFER, 2, addressof(TOO_FEW)), (1, BUFFER, 2, addressof(ENOUGH), 3, 1)],
    ids=["nothing", "no size", "too small", "an unknown option"],
)
def test_anything_else_is_refused(options):
    extra = (c_uint64 * 7)(*options or ())
    with pytest.raises(NotReplayableError, match="packed in a way"):
        _argument_addresses(KernelParams(extra=addressof(extra) if options else 0), PLACES)
