"""Writes reference.md from the docstrings. It reads the source, so every Python gives the same page."""

import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path

import aiordd
import aiordd.fastapi

PAGE = Path(__file__).with_name("reference.md")
WIDTH = 110

PUBLIC = {name: getattr(module, name) for module in (aiordd, aiordd.fastapi) for name in module.__all__}
# A name that is in no list goes into the last section.
SECTIONS = {
    "Running jobs": [
        "Context",
        "RDD",
        "RecordStream",
        "WindowStream",
        "Window",
        "Stats",
        "JobGroup",
        "Submission",
        "Limit",
        "RetryAfter",
        "Memo",
        "RayExecutor",
    ],
    "Shared state": ["Broadcast", "Accumulator", "resource", "Resource"],
    "In aiordd.fastapi": aiordd.fastapi.__all__,
    "Watching": [*(name for name in PUBLIC if re.search("Info$|^Event", name)), "Failure", "Metrics"],
    "Formats": [*(name for name in PUBLIC if name.endswith("Format")), "FileSplit", "File"],
    "Errors": [name for name in PUBLIC if name.endswith("Error")],
}
SECTIONS["Nodes"] = sorted(set(PUBLIC).difference(*SECTIONS.values()))

# Users get these from the engine, and never call the class.
MADE_BY_ENGINE = {
    "Submission",
    "RDD",
    "RecordStream",
    "WindowStream",
    "JobGroup",
    "TaskContext",
    "EventStream",
    *SECTIONS["Shared state"],
}
# Members that only the engine uses.
INTERNAL = {
    "locate",
    "open",
    "own",
    "complete",
    "segments",
    "node_state",
    "fused",
    "optimize",
    "stalls",
    "attach_call_site",
}
INTERNAL |= {
    "record_files",
    "skip",
    "system",
    "content",
    "squares",
    "frames",
    "opening",
    "map_side_aggregator",
}
# These have no docstring to read.
ALIASES = {"ContextDep": "Annotate a handler's parameter with it to get the app's Context."}


@functools.cache
def statements_of(file):
    return ast.parse(Path(file).read_text()).body


def definition_of(thing):
    """The last of that name, since overloads come first."""
    statements = statements_of(inspect.getsourcefile(thing))
    return [node for node in statements if getattr(node, "name", None) == thing.__name__][-1]


def decorated(function, name):
    return name in map(ast.unparse, function.decorator_list)


def signature(function, name):
    arguments = re.sub(r"^self(, |$)", "", ast.unparse(function.args))
    arguments = re.sub(r"^self: \w+\[", "self: RDD[", arguments)
    arguments = re.sub(r"(?<=\S)=", " = ", arguments)
    result = ast.unparse(function.returns) if function.returns and function.name != "__init__" else None
    if decorated(function, "property"):
        return f"{name}: {result}"
    prefix = "async " if isinstance(function, ast.AsyncFunctionDef) else ""
    return f"{prefix}{name}({arguments})" + (f" -> {result}" if result else "")


def declaration(function, name, overloads=()):
    """An overloaded function's own signature is full of `Any`, so its overloads stand for it."""
    return code([signature(form, name) for form in overloads or [function]])


def code(lines):
    # Lines break only before a parameter.
    glued = (re.sub(r"(?<!,) | (?!\*|\w+:)", "\0", line) for line in lines)
    wrapped = (textwrap.fill(line, WIDTH, subsequent_indent="    ", break_long_words=False) for line in glued)
    return "```py\n" + "\n".join(wrapped).replace("\0", " ") + "\n```" if lines else ""


def prose(definition):
    text, prompt, example = (ast.get_docstring(definition) or "").partition(">>> ")
    return [text.strip(), f"```pycon\n{prompt}{example}\n```" if example else ""]


def own_bodies(cls):
    """The statements of a class and of its mixins, base first. Public bases have their own entries."""
    owners = [cls]
    for base in cls.__mro__[1:]:
        if base in PUBLIC.values() or not base.__module__.startswith("aiordd."):
            break
        owners.append(base)
    return [statement for owner in reversed(owners) for statement in definition_of(owner).body]


def is_shown(name):
    return not name.startswith("_") and name not in INTERNAL


def class_entry(name, cls):
    # What an executor inherits is between it and the scheduler.
    body = definition_of(cls).body if cls is aiordd.RayExecutor else own_bodies(cls)
    methods = {}
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            methods.setdefault(node.name, []).append(node)
    bases = [base.__name__ for base in cls.__mro__[1:] if base in PUBLIC.values()][:1]
    bases += [base.__name__ for base in cls.__bases__ if base.__module__ == "builtins" and bases]
    fields = [node for node in body if isinstance(node, ast.AnnAssign) and is_shown(node.target.id)]
    lines = [f"{node.target.id}: {ast.unparse(node.annotation)}" for node in fields]
    if "__init__" in methods and name not in MADE_BY_ENGINE:
        lines.insert(0, signature(methods["__init__"][-1], name))
    documented = {key: forms for key, forms in methods.items() if ast.get_docstring(forms[-1])}
    for key, (*_, method) in methods.items():
        if is_shown(key) and key not in documented and decorated(method, "property"):
            lines.append(signature(method, key))

    yield code(lines)
    yield f"A subclass of {' and '.join(f'`{base}`' for base in bases)}." if bases else ""
    yield from prose(definition_of(cls))
    for key, (*earlier, method) in documented.items():
        if is_shown(key):
            yield f"#### {name}.{key}"
            yield declaration(method, key, [form for form in earlier if decorated(form, "overload")])
            yield from prose(method)


def entry(name):
    thing = PUBLIC[name]
    yield f"### {name}"
    if name in ALIASES:
        yield ALIASES[name]
    elif inspect.isclass(thing):
        yield from class_entry(name, thing)
    else:
        yield declaration(definition_of(thing), name)
        yield from prose(definition_of(thing))


def paragraphs():
    yield "# Reference"
    yield "<!-- fmt: off -->"
    yield "`make reference` writes this page from the docstrings. In the examples, `ctx` is an open Context."
    yield "The `**options` are those of [steps](async-steps.md#options) or of [files](files.md#paths)."
    yield "\n".join(
        f"- **{title}:** " + ", ".join(f"[{name}](#{name.lower()})" for name in names)
        for title, names in SECTIONS.items()
    )
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names:
            yield from entry(name)


def page():
    return "\n\n".join(filter(None, paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
