"""One awaited action: it readies the lineage, asks for results, and lets go of what it held."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aiordd.core.dependency import NarrowDependency, ShuffleDependency
from aiordd.core.errors import Origin, action_origin
from aiordd.core.lifetimes import Once, outlast
from aiordd.core.lineage import dependencies_at, dependencies_of, narrow_parents_of, parents_first, parents_of
from aiordd.core.node import Ledger, Node, Partition
from aiordd.core.stalls import Stalls
from aiordd.core.task import Metrics
from aiordd.nodes.cached import calls_out, may_differ
from aiordd.nodes.partitions import MapPartitions
from aiordd.nodes.shuffle_writer import writer_for
from aiordd.nodes.sources import Range
from aiordd.scheduler.groups import active_groups
from aiordd.scheduler.results import Gathered, Outlet, Results, Streamed
from aiordd.scheduler.skips import Skips
from aiordd.scheduler.surroundings import Surroundings
from aiordd.shipping.parcel import pack_node
from aiordd.shipping.resource import Resource
from aiordd.storage.workspace import SpillFile
from aiordd.watching.monitor import JobWatch

if TYPE_CHECKING:
    from aiordd.scheduler.runner import Runner


def per_partition(node: Node[Any], function: Callable[[Iterator[Any]], Any]) -> Node[Any]:
    return MapPartitions(node, lambda records: (function(records),))


class Action:
    def __init__(self, runner: Runner, origin: Origin, watch: JobWatch | None) -> None:
        self.runner = runner
        self.origin = origin
        self.watch = watch
        self.context = contextvars.copy_context()
        self.skips = Skips()
        self.surroundings = Surroundings(origin, runner.executor.in_process)
        self.stalls = Stalls(
            partial(SpillFile, runner.settings.scratch_dir or tempfile.gettempdir(), Metrics())
        )
        self.may_stop_early = False
        self.result_size = 0
        # Its runs that the scheduler has stopped, and that are still winding down.
        self.stopping: set[asyncio.Task[None]] = set()
        self._held: dict[int, Ledger] = {}

    def hold(self, ledger: Ledger) -> None:
        """Keeps the node's partitions as blocks until this action ends."""
        if ledger.id not in self._held:
            self._held[ledger.id] = ledger
            ledger.holds += 1

    def release(self) -> None:
        for ledger in self._held.values():
            ledger.holds -= 1
            self.runner.stages.let_go(ledger)
        self._held.clear()
        self.runner.stages.evict()
        self.runner.advance()
        self.skips.log()

    async def partitions(self, root: Node[Any], *, for_running: bool = False) -> Sequence[Partition]:
        """Lists partitions from the sources down, so that no node's own call recurses."""
        runner = self.runner
        links: dict[int, Any] = {}

        def parents(node: Node[Any]) -> list[Node[Any]]:
            known = not for_running and node.ledger.partitions is not None
            links[node.ledger.id] = [] if known else runner.stages.unfinished_links(node)
            return [link.parent for link in links[node.ledger.id]]

        nodes = parents_first(root, parents)
        if for_running:
            for node in nodes:
                node.ledger.pinned = node.ledger.pinned or self._must_pin(node)
            self._hold_what_is_read_twice(nodes, links)
        for node in nodes:
            if not node.ledger.ready:
                await self._ready(node, for_running)
                await runner.pacer.pause()
            if for_running:
                await runner.executor.admit(node)
        self.surroundings.extend(root.ledger.reach)
        return await root.get_partitions()

    async def locations(self, node: Node[Any], index: int) -> list[str]:
        await self.partitions(node)
        hosts: list[str] = []
        pending = [(node, index)]
        while pending:
            node, index = pending.pop()
            hosts += await node.preferred_locations((await node.get_partitions())[index])
            for link in dependencies_at(node, index):
                if isinstance(link, NarrowDependency):
                    pending += [(link.parent, parent_index) for parent_index in link.get_parents(index)]
        return list(dict.fromkeys(hosts))

    def _must_pin(self, node: Node[Any]) -> bool:
        if node.pins is None or node.pins == "always":
            return node.pins is not None
        if not calls_out(node):
            return False
        if node.pins == "if_differing_and_finite" and self.may_stop_early:
            return not any(map(_may_be_endless, parents_first(node, narrow_parents_of)))
        return True

    def _hold_what_is_read_twice(self, nodes: list[Node[Any]], links: dict[int, Any]) -> None:
        """Calls may cost money, so what follows from them is computed once however often it is read."""
        if not any(map(may_differ, nodes)):
            return
        reads: Counter[int] = Counter()
        for link in (link for some in links.values() for link in some):
            reads[link.parent.ledger.id] += 2 if getattr(link, "overlaps", False) else 1
        costly = set()
        for node in nodes:
            ledger = node.ledger
            narrow = (link.parent for link in links[ledger.id] if isinstance(link, NarrowDependency))
            if may_differ(node) or any(parent.ledger.id in costly for parent in narrow):
                if ledger.stored or reads[ledger.id] > 1:
                    self.hold(ledger)
                else:
                    costly.add(ledger.id)

    async def _ready(self, node: Node[Any], for_running: bool) -> None:
        ledger = node.ledger
        if node.on not in ("workers", "loop", "anywhere"):
            raise ValueError(f'{type(node).__name__}.on must be "workers" or "loop", not {node.on!r}')
        if type(node).prepare is not Node.prepare and (for_running or node.prepares_partitions):
            ledger.prepared = ledger.prepared or Once()
            await ledger.prepared.run(lambda: self._prepare(node))
        partitions = await node.get_partitions()
        if type(node).__module__.partition(".")[0] != "aiordd":
            _check_partitions(node, partitions)
        if not for_running:
            return
        ledger.size_hint = node.size_hint([parent.ledger.size_hint for parent in parents_of(node)])
        if type(node).preferred_locations is not Node.preferred_locations:
            ledger.locations = [await node.preferred_locations(split) for split in partitions]
        reach = [parent.ledger.reach for parent in parents_of(node)]
        if node.on != "loop":
            reach.append(pack_node(node).reach)
        for link in dependencies_of(node):
            if isinstance(link, ShuffleDependency):
                writer = await writer_for(link, ledger.origin, self.runner.default_parallelism)
                link.writer = link.writer or writer  # Another action may have got there first.
                pack_node(link.writer)
        ledger.reach = frozenset().union(*reach)
        for resource in (reached for reached in ledger.reach if isinstance(reached, Resource)):
            self.runner.resources.release_when_dropped(resource)
        ledger.ready = True

    async def _prepare(self, node: Node[Any]) -> None:
        # Other actions may come to share this work, so no one action's group may cancel it.
        active_groups.set(())
        action_origin.set(node.ledger.origin)
        runner = self.runner

        async def run_job(
            source: Node[Any],
            function: Callable[[Iterator[Any]], Any] | None = None,
            partitions: Sequence[int] | None = None,
        ) -> list[Any]:
            if calls_out(source) and any(source is parent for parent in parents_of(node)):
                source.ledger.pinned = True  # The node will read these records again.
            source = source if function is None else per_partition(source, function)
            parts = await runner.submit(lambda action: action.gather(source, partitions))
            return parts if function is None else [value for (value,) in parts]

        await node.prepare(run_job)

    async def _run(self, results: Results) -> None:
        runner = self.runner
        if self.watch is not None:
            self.watch.planned(
                results.node, results.stage.id, len(results.partitions), runner.stages.finished
            )
        runner.machine.add_job(results)
        try:
            if results.partitions:
                results.start()
                runner.advance()
                await results.outcome
        finally:
            results.outcome.cancel()
            if not results.outcome.cancelled():
                results.outcome.exception()
            runner.machine.end_job(results)
            runner.advance()
            await outlast(*self.stopping)

    async def batches(
        self, node: Node[Any], partitions: Sequence[int] | None = None, enough: int = sys.maxsize
    ) -> list[list[Sequence[Any]]]:
        """The batches of each of the given partitions, or of the first few that hold `enough` records."""
        count = len(await self.partitions(node, for_running=True))
        wanted = range(count) if partitions is None else list(partitions)
        if strays := [index for index in wanted if not 0 <= index < count]:
            raise IndexError(f"there is no partition {strays[0]}: the RDD has {count}")
        results = Gathered(self, node, list(dict.fromkeys(wanted)), enough)
        try:
            await self._run(results)
            if len(set(wanted)) < len(wanted):  # Copies, since `flatten` empties what it is given.
                return [[list(batch) for batch in results.batches[index]] for index in wanted]
            return [results.batches[index] for index in results.partitions]
        finally:
            results.dissolve()

    async def flatten(self, parts: Sequence[Sequence[Sequence[Any]]]) -> list[Any]:
        records: list[Any] = []
        for batch in (batch for batches in parts for batch in batches):
            records += batch
            if isinstance(batch, list):
                batch.clear()  # Or all would be freed in one long stall.
            await self.runner.pacer.pause()
        return records

    async def gather(self, node: Node[Any], partitions: Sequence[int] | None = None) -> list[list[Any]]:
        """The records of each of the given partitions."""
        return [await self.flatten([batches]) for batches in await self.batches(node, partitions)]

    async def stream(self, node: Node[Any], outlet: Outlet, ordered: bool) -> None:
        self.may_stop_early = True
        self.stalls.is_wanted = lambda: outlet.is_asked
        count = len(await self.partitions(node, for_running=True))
        results = Streamed(self, node, range(count), outlet, ordered)
        try:
            await self._run(results)
        finally:
            results.dissolve()


def _may_be_endless(node: Node[Any]) -> bool:
    """Whether it is an async generator of the user's, or a range that stands in for an endless one."""
    if isinstance(node, Range):
        return len(node.numbers) > 10**8
    is_source = node.indeterminate and not node.dependencies
    return is_source or inspect.isasyncgenfunction(getattr(node, "function", None))


def _check_partitions(node: Node[Any], partitions: Any) -> None:
    if not isinstance(partitions, Sequence) or not all(
        isinstance(split, Partition) and split.index == position for position, split in enumerate(partitions)
    ):
        raise ValueError(
            f"{type(node).__name__}.get_partitions must return a list of Partition, indexed from 0"
        )
