"""Notices records that wait for the end of an endless generator, which would leave every window short.

No generator says whether it will end. So such a wait is an error once nothing has ended for a while.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from aiordd.core.builtin_node import traits
from aiordd.core.node import Node
from aiordd.driver.tasks.task_spec import TaskSpec
from aiordd.nodes.windows.times import SECOND
from aiordd.planner.plan import PhysicalStage

# Where generators have ended before, a delay is more likely a slow supplier than a subscription.
_MORE_PATIENCE = 30

BEHIND_A_PARTITION = "Give it a concurrency= that covers them all."
BEHIND_A_CALL = (
    "Give it ordered=False and a concurrency= that covers them all, and no retries=, on_error= or memo=, "
    "which hold items back."
)
_BEHIND_A_STAGE = (
    "A later step needs all their records first: a shuffle, a cache, or a second reading of them, as in "
    "a union of two filters. Move that step after windows."
)


class Wait(NamedTuple):
    """Records that wait for some of a node's generators, in one partition or in all."""

    node: Node[Any]
    partition: int | None
    # How many have ended so far.
    ended: int
    way_out: str


def may_subscribe(node: Node[Any]) -> bool:
    return traits(node).may_subscribe or inspect.isasyncgenfunction(traits(node).function)


def refuse_reading_in_turn(spec: TaskSpec) -> None:
    for node_id, count in Counter(node_id for node_id, _ in spec.reads.keys() - spec.cached).items():
        if count > 1 and may_subscribe(node := spec.nodes[node_id]):
            raise ValueError(
                f"a later step, such as coalesce, reads the partitions of {node.node_state.origin} one after "
                "another, so an endless one would keep the rest out of the windows. Move it after windows."
            )


def waits_for_stages(stages: Iterable[PhysicalStage], finished: Callable[[int], int]) -> Iterator[Wait]:
    for stage in stages:
        if stage.kind in ("shuffle", "cache") and (ended := finished(stage.id)) < (stage.partitions or 0):
            nodes = (operator.node for operator in stage.operators)
            yield from (Wait(node, None, ended, _BEHIND_A_STAGE) for node in nodes if may_subscribe(node))


class Starvation:
    """Times are in microseconds, and count only while the feed waits for records."""

    def __init__(self, idle: int) -> None:
        self._idle = idle
        self._since: dict[Wait, int] = {}

    def check(self, waits: Iterable[Wait], now: int) -> None:
        self._since = {wait: self._since.get(wait, now) for wait in waits}
        for wait, since in self._since.items():
            if now - since >= self._idle * (_MORE_PATIENCE if wait.ended else 1):
                raise ValueError(
                    f"records have waited {(now - since) / SECOND:.3g} s for the end of generators of "
                    f"{wait.node.node_state.origin}, so the windows lack them. {wait.way_out} "
                    "If the generators do end, raise the idle= of windows."
                )
