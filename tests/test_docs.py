"""Runs every example in the docstrings, the README and the manual."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import aiordd

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


def docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(aiordd.__path__, "aiordd.")]
    sources = [(name, Path(importlib.util.find_spec(name).origin).read_text()) for name in names]
    modules = [importlib.import_module(name) for name, source in sources if ">>> " in source]
    return [test for module in modules for test in doctest.DocTestFinder().find(module) if test.examples]


async def run(source, name, mode, namespace):
    outcome = eval(compile(source, name, mode, flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
    if inspect.iscoroutine(outcome):
        await outcome


@pytest.mark.parametrize("test", docstring_examples(), ids=lambda test: test.name)
async def test_docstring(pctx, test, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"ctx": pctx, "aiordd": aiordd, "__name__": "__main__"}
    for example in test.examples:
        await run(example.source, "<example>", "single", namespace)
        assert capsys.readouterr().out == example.want


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
async def test_page(pctx, page, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"ctx": pctx, "aiordd": aiordd, "__name__": "__main__"}
    text = page.read_text()
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    for block in blocks:
        # In a file of its own, since only a function whose source can be read runs on columns.
        script = tmp_path_factory.mktemp("example") / f"{page.name}.py"
        script.write_text(source := "\n" * text.count("\n", 0, block.start(1)) + block[1])
        await run(source, str(script), "exec", namespace)
