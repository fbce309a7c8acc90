"""The suites by name. Each module has a `SUITE`."""

from importlib import import_module

MODULES = {
    "core": "core",
    "sql": "sql",
    "shapes": "shapes",
    "latency": "latency",
    "operations": "operations",
    "async": "service",
    "files": "files",
    "tables": "tables",
    "windows": "windows",
    "memory": "bounded",
    "watching": "watching",
    "scheduler": "scheduling",
    "ray": "cluster",
}


def load(name):
    return import_module(f"{__name__}.{MODULES[name]}").SUITE
