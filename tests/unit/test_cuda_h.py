"""Names from cuda.h are looked up as they are used, so a wrong one on a path that needs a GPU would go unseen."""

import functools
import pathlib
import re

import jaxbridge
from jaxbridge._cuda import cuda_h


def test_every_name_that_the_source_uses_exists():
    used, package = set(), pathlib.Path(jaxbridge.__file__).parent
    for text in (path.read_text() for path in package.rglob("*.py")):
        used |= set(re.findall(r"\bcu\.(CU[\w.]*\w)", text))
        # A member that is reached through a local name must be in one of the enums that its file names.
        enums = [getattr(cuda_h, name) for name in re.findall(r"\bcu\.(CU\w+)", text)]
        for member in re.findall(r"\b(?!cu\.)[a-z]+\.(CU\w+)", text):
            assert any(hasattr(enum, member) for enum in enums), member
    assert len(used) > 30
    for name in used:
        functools.reduce(getattr, name.split("."), cuda_h)
