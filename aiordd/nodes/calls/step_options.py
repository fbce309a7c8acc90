"""Checks a step's options, and decides from them and its function where it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

from aiordd.core.arguments import any_function, is_async, positive_number, whole_number
from aiordd.core.skipping import ErrorPolicy, OnError
from aiordd.nodes.calls.limit import Limit
from aiordd.nodes.calls.memo.memo import Memo

Place: TypeAlias = Literal["workers", "loop", "threads"]
Retryable: TypeAlias = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], object]

DEFAULT_CONCURRENCY = 16


class StepOptions(TypedDict, total=False):
    """The keyword options of `map`, `filter`, `flat_map` and their like."""

    on: Place | None
    concurrency: int | None
    rate: float | None
    limit: Limit | None
    ordered: bool
    timeout: float | None
    retries: int
    retry_on: Retryable
    on_error: OnError
    max_errors: int | None
    memo: Memo | None


def place_of(function: Callable[..., Any], on: Place | None, concurrency: int | None) -> Place:
    any_function("the step's function", function)
    if on not in (None, "workers", "loop", "threads"):
        raise ValueError(f'on must be "workers", "loop" or "threads", not {on!r}')
    if on == "threads" and is_async(function):
        raise ValueError('on="threads" is for plain functions; an async one runs on the loop without it')
    if concurrency is not None:
        whole_number("concurrency", concurrency)
    return on or ("loop" if is_async(function) or concurrency is not None else "workers")


@dataclass
class CallPlan:
    """How a step makes its calls, when a fused loop will not do."""

    place: Place
    # Whether the function must, may or must not return something to await.
    awaits: Literal["must", "may", "never"]
    concurrency: int
    limits: list[Limit]
    ordered: bool
    timeout: float | None
    retries: int
    retry_on: Retryable
    policy: ErrorPolicy
    memo: Memo | None

    def is_retryable(self, error: Exception) -> bool:
        test = self.retry_on
        return isinstance(error, test) if isinstance(test, type | tuple) else bool(test(error))


def plan_calls(function: Callable[..., Any], options: StepOptions) -> CallPlan | None:
    """None for a plain step in the workers with nothing to retry, skip or keep."""
    if unknown := sorted(options.keys() - StepOptions.__annotations__.keys()):
        raise TypeError(
            f"{unknown[0]}= is not a step option; they are {', '.join(StepOptions.__annotations__)}"
        )
    if not options and callable(function) and not is_async(function):
        return None
    on, concurrency, limit = options.get("on"), options.get("concurrency"), options.get("limit")
    rate, timeout, ordered = options.get("rate"), options.get("timeout"), options.get("ordered", True)
    place = place_of(function, on, concurrency)
    plain = not is_async(function) and concurrency is None
    given = {"rate": rate, "limit": limit, "timeout": timeout, "ordered": None if ordered else False}
    for name in (name for name, value in given.items() if value is not None):
        if place == "workers" and plain:
            raise ValueError(
                f"{name}= applies to async and thread steps. Make the function an `async def`, give "
                'concurrency= if it returns an awaitable, or give on="threads" if it blocks.'
            )
        if place == "workers" and name in ("rate", "limit"):
            raise ValueError(f'{name}= cannot be shared between processes; drop it, or drop on="workers"')
        if place == "loop" and plain and name == "timeout":
            raise ValueError('timeout= cannot stop a plain function on the loop; use on="threads"')
    if limit is not None and not isinstance(limit, Limit):
        raise TypeError(
            f"limit must be an aiordd.Limit, not {type(limit).__name__}; did you mean concurrency=?"
        )

    retries = whole_number("retries", options.get("retries", 0), minimum=0)
    retry_on = options.get("retry_on", Exception)
    kinds = retry_on if isinstance(retry_on, tuple) else (retry_on,)
    if callable(retry_on) and not isinstance(retry_on, type):
        if is_async(retry_on):
            raise TypeError("retry_on must be a plain function, not an async one")
    elif not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(
            f"retry_on must be an exception class, a tuple of them or a function, not {retry_on!r}"
        )
    if "retry_on" in options and not retries:
        raise ValueError("retry_on= does nothing without retries=")
    policy = ErrorPolicy(options.get("on_error", "raise"), options.get("max_errors"))
    if (memo := options.get("memo")) is not None:
        if not isinstance(memo, Memo):
            raise TypeError(f"memo must be an aiordd.Memo(path, name), not {type(memo).__name__}")
        memo = memo._claim(function)
    elif place == "workers" and plain and not retries and policy.raises:
        return None

    if concurrency is None:
        sequential = plain and place != "threads"
        concurrency = 1 if sequential else (limit and limit.concurrency) or DEFAULT_CONCURRENCY
    awaits: Any = (
        "never" if plain or place == "threads" else "may" if on and not is_async(function) else "must"
    )
    limits = [] if place == "workers" else [Limit(concurrency, rate), *([limit] if limit else [])]
    seconds = None if timeout is None else positive_number("timeout", timeout)
    return CallPlan(place, awaits, concurrency, limits, ordered, seconds, retries, retry_on, policy, memo)
