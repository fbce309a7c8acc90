"""Which parts of its argument a function needs, given which parts of its result are needed."""

from typing import TypeAlias, cast

from aiordd.compiler.columns.lowering import Captured, distinct_parts
from aiordd.compiler.expressions import Constant, Expression, Operation, Variable

# By key or position, what is needed of each member. None stands for the whole.
Demand: TypeAlias = "dict[str | int, Demand] | None"


def either(first: Demand, second: Demand) -> Demand:
    if first is None or second is None:
        return None
    return first | {key: either(first.get(key, {}), inner) for key, inner in second.items()}


def fields_of(demand: Demand) -> frozenset[str] | None:
    """The fields of a dict that are enough."""
    if demand is None or not all(isinstance(key, str) for key in demand):
        return None
    return frozenset(map(str, demand))


def demand_on(argument: Expression, tree: Expression, wanted: Demand) -> Demand:
    parts = distinct_parts(tree)
    is_pure = not any(isinstance(part, Operation) and part.operator == "Opaque" for part in parts)
    demands: dict[int, Demand] = {id(tree): wanted}
    for part in reversed(parts):
        if isinstance(part, Operation):
            passed = _passed_down(part, demands[id(part)], is_pure)
            for position, operand in enumerate(part.operands):
                demands[id(operand)] = either(demands.get(id(operand), {}), passed.get(position))
    return demands.get(id(argument), {})


def _passed_down(tree: Operation, wanted: Demand, is_pure: bool) -> dict[int, Demand]:
    """By operand. One that is left out is needed whole."""
    operands = tree.operands

    def key_at(position: int) -> str | int | None:
        key = operands[position] if position < len(operands) else None
        if not isinstance(key, Constant) or (type(key) is Captured and not is_pure):
            return None
        return key.value if key.kind is str or (key.kind is int and key.value >= 0) else None

    match tree.operator:
        case "getitem" | ".get" if (key := key_at(1)) is not None:
            return {0: {key: wanted}}
        case "contains" if isinstance(key := key_at(1), str) and isinstance(operands[0], Variable):
            return {0: {key: {}}}
        case "Then":
            return {n: {} for n in range(len(operands))} | {len(operands) - 1: wanted}
        case "IfExp":
            return {1: wanted, 2: wanted}
        case "Unpack" if wanted is not None:
            return {0: either({0: {}}, wanted)}
        case "Tuple" if wanted is not None and all(isinstance(key, int) for key in wanted):
            return {n: wanted.get(n, {}) for n in range(len(operands))}
        case "Dict" if wanted is not None and fields_of(wanted) is not None:
            keys = {n + 1: key_at(n) for n in range(0, len(operands), 2)}
            spread = {
                2 * n + 1: wanted
                for n, is_spread in enumerate(cast("tuple[bool, ...]", tree.detail))
                if is_spread
            }
            return {n: wanted.get(key, {}) for n, key in keys.items() if key is not None} | spread
    return {}
