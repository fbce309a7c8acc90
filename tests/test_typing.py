"""What the package exports, and the types that checkers infer for a user's program."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import aiordd

PROGRAM = Path(__file__).with_name("typed_program.py")


def test_the_package_is_marked_as_typed():
    assert Path(aiordd.__file__).with_name("py.typed").is_file()


def test_all_lists_exactly_the_public_names():
    public = {name for name, value in vars(aiordd).items() if name[0] != "_" and not inspect.ismodule(value)}
    assert public - {"TYPE_CHECKING", "Any"} <= set(aiordd.__all__)
    assert [name for name in aiordd.__all__ if not inspect.getdoc(getattr(aiordd, name))] == []


@pytest.mark.parametrize("kind", [aiordd.Context, aiordd.RDD])
def test_public_methods_are_documented_and_annotated(kind):
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if name[0] != "_":
            assert method.__doc__, name
            assert method.__annotations__.keys() >= {*inspect.signature(method).parameters, "return"} - {
                "self"
            }


@pytest.mark.heavy
@pytest.mark.parametrize(
    "checker", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=["mypy", "pyright"]
)
def test_record_types_are_inferred(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it asks PyPI for its latest version.
    command = [sys.executable, "-m", *checker, PROGRAM]
    done = subprocess.run(command, capture_output=True, text=True, cwd=PROGRAM.parent.parent)
    assert done.returncode == 0, done.stdout + done.stderr
