"""aiordd inside a FastAPI service: one Context for the app's life, and jobs that end with their request."""

from importlib.util import find_spec

if not (find_spec("fastapi") and find_spec("jinja2")):
    raise ImportError("aiordd.fastapi needs the fastapi extra: pip install '/path/to/aiordd[fastapi]'")

from aiordd.fastapi.dependencies import ContextDep
from aiordd.fastapi.lifetime import lifespan
from aiordd.fastapi.pages import dashboard
from aiordd.fastapi.responses import CSVResponse, NDJSONResponse

__all__ = ["CSVResponse", "ContextDep", "NDJSONResponse", "dashboard", "lifespan"]
