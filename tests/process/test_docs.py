"""The manual is true: its code runs, its links lead somewhere, and its reference follows the source."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
from libraries import run_python
from tensors import needs_torch

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EITHER = re.compile(r"import (numpy|cupy) as xp  # or (cupy|numpy)")

pytestmark = pytest.mark.route("default")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if not languages or language in languages]


def needs_gpu(code):
    return bool(re.search(r"\bcupy\.|torch\.cuda", code))


def scripts():
    """A page's blocks run in order: without a GPU, up to the first that needs one; with a GPU, all."""
    for page in PAGES:
        every = blocks(page, "python", "text")
        count = next((index for index, (_, code) in enumerate(every) if needs_gpu(code)), len(every))
        marks = [needs_torch] * any("import torch" in code for _, code in every)
        if count:
            yield pytest.param(every[:count], False, marks=marks, id=page)
        if count < len(every) or any(EITHER.search(code) for _, code in every):
            # Timing chooses what is fused, and other processes on the GPU would drown the difference.
            marks = marks + [pytest.mark.whole_gpu] * any(").fusion" in code for _, code in every)
            yield pytest.param(every, True, marks=[*marks, pytest.mark.gpu], id=f"{page}-gpu")


@pytest.mark.parametrize(("parts", "gpu"), list(scripts()))
def test_a_page_prints_what_it_says(parts, gpu):
    code, promised = "\n".join(text for language, text in parts if language == "python"), []
    for language, text in parts:
        promised += text.splitlines() if language == "text" else re.findall(r"print\(.*\)  # (.*)", text)
    if gpu and EITHER.search(code):
        code = code.replace('library="numpy"', 'library="cupy"')
    code = EITHER.sub(f"import {'cupy' if gpu else 'numpy'} as xp  #", code)
    assert promised and run_python(code, gpu=gpu).splitlines() == promised


@pytest.mark.parametrize("page", PAGES)
def test_every_other_block_is_checked(page):
    assert {language for language, _ in blocks(page)} <= {"python", "text", "toml", "sh", "mermaid"}
    for _, text in blocks(page, "toml"):
        (target,) = tomllib.loads(text)["project"]["entry-points"]["jaxbridge.backends"].values()
        assert re.fullmatch(r"\w+:BACKEND", target)
    # These install things, so it is CI's script that runs them.
    for command in (line for _, text in blocks(page, "sh") for line in text.splitlines()):
        wanted = re.escape(shlex.join(shlex.split(command, comments=True)))
        assert re.search(rf"^[^#\n]*\b{wanted}(?![\w/])", (ROOT / ".ci" / "run").read_text(), re.MULTILINE), command


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], path


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\| \[.*?\]\(docs/(.*?)\.md\)", PAGES["README"].read_text())) == set(PAGES) - {"README"}


def test_the_reference_is_that_of_the_docstrings():
    assert runpy.run_path(ROOT / "docs" / "make_api.py")["page"]() == PAGES["api"].read_text(), "run `make docs`"
