"""The reference is current and complete, and the manual's links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import aiordd

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "docs" / "reference.md"


def test_the_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["page"]()
    is_current = page == REFERENCE.read_text()  # Apart, as pytest takes minutes to compare long texts.
    assert is_current, "run `make reference`"


def test_the_reference_has_every_name_and_method():
    methods = [
        f"{cls.__name__}.{name}"
        for cls in (aiordd.Context, aiordd.RDD)
        for name in dir(cls)
        if name[0] != "_"
    ]
    assert set(aiordd.__all__ + methods) <= set(headings(REFERENCE))


def headings(page):
    return re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)


def without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings(target)
            ]
