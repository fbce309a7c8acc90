"""Records as JSON for a response."""

import json
from collections.abc import Iterable
from enum import Enum
from pathlib import PurePath
from typing import Any

import msgspec
from fastapi.encoders import ENCODERS_BY_TYPE, jsonable_encoder
from pydantic import BaseModel

from aiordd.core.imports import if_imported

# Of anything else FastAPI tries `dict(value)`, which makes {"U": "S"} of an array that holds "US".
_KNOWN_TO_FASTAPI = (
    BaseModel,
    Enum,
    PurePath,
    *(kind for kind, encoder in ENCODERS_BY_TYPE.items() if isinstance(kind, type) and encoder is not list),
)


def _simpler(value: Any) -> Any:
    """For what msgspec does not know. It asks again about the result and its parts."""
    if value is None or isinstance(value, bool):  # As a dict's key.
        return json.dumps(value)
    if isinstance(value, str | int | float):
        return json.loads(json.dumps(value))
    if (pandas := if_imported("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, _KNOWN_TO_FASTAPI):
        return jsonable_encoder(value)
    if callable(getattr(value, "keys", None)):
        return dict(value)
    if hasattr(value, "tolist") and hasattr(value, "dtype"):  # NumPy would give nanoseconds as a number.
        return (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    if isinstance(value, Iterable):
        return list(value)
    # As in FastAPI, without SQLAlchemy's bookkeeping.
    if fields := {key: it for key, it in getattr(value, "__dict__", {}).items() if not key.startswith("_sa")}:
        return fields
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert it in a map first.")


encode_lines = msgspec.json.Encoder(enc_hook=_simpler).encode_lines
