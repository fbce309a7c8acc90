"""Transformations that bring equal keys together, or put keys in order.

Where one takes `num_partitions`, a Partitioner may stand in its place. With neither, it keeps a
parent's partitioner, and so avoids that parent's shuffle, or else hashes into `default_parallelism`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from aiordd.core.arguments import plain_functions
from aiordd.core.dependency import Aggregator, KeyOrdering, Serializer, StartingFrom
from aiordd.core.node import Dependency, Node
from aiordd.core.partitioner import HashPartitioner, Partitioner, RangePartitioner
from aiordd.nodes.wide import pair_functions
from aiordd.nodes.wide.grouped import Grouped, Joined
from aiordd.nodes.wide.shuffled import Shuffled
from aiordd.planner.rules.skip_shuffle import link_by_key, placed_by_key
from aiordd.rdd.base import T_co
from aiordd.rdd.shapes import Shapes
from aiordd.shuffle.join import Join

if TYPE_CHECKING:
    from aiordd.rdd import RDD

C = TypeVar("C")
K = TypeVar("K")
V = TypeVar("V")
W = TypeVar("W")

Partitions: TypeAlias = int | Partitioner | None
PartitionFunc: TypeAlias = Callable[[Any], int] | None


def _asked(wanted: Partitions, function: PartitionFunc, serializer: Serializer | None) -> tuple[object, ...]:
    """A shuffle's arguments. Its placement will not do for them: that depends on the context and parents."""
    # A copy, since a RangePartitioner gets its bounds at the first action.
    return copy.copy(wanted) if isinstance(wanted, RangePartitioner) else wanted, function, serializer


class Keyed(Shapes[T_co]):
    def _placement(
        self, wanted: Partitions, function: PartitionFunc = None, *others: Node[Any]
    ) -> Partitioner:
        if isinstance(wanted, Partitioner):
            if function is not None:
                raise ValueError("give a Partitioner or a partition_func, not both")
            return wanted
        found = [node.partitioner for node in (self.node, *others)]
        # One side's bounds may not be comparable with the other side's keys.
        agreed = all(p is found[0] for p in found)
        existing = [p for p in found if p is not None and (agreed or not isinstance(p, RangePartitioner))]
        if wanted is None and function is None and existing:
            return max(existing, key=lambda partitioner: partitioner.num_partitions)
        return HashPartitioner(self._driver.env.default_parallelism if wanted is None else wanted, function)

    def _combine(
        self,
        aggregator: Aggregator,
        wanted: Partitions,
        function: PartitionFunc,
        serializer: Serializer | None,
        *arguments: object,
    ) -> RDD[Any]:
        placement = self._placement(wanted, function)
        arguments += _asked(wanted, function, serializer)
        return self._wrap(self._placed(placement, aggregator, serializer), *arguments)

    def _placed(
        self, placement: Partitioner, aggregator: Aggregator | None, serializer: Serializer | None
    ) -> Node[Any]:
        return placed_by_key(self.node, placement, aggregator, serializer, self._driver.env.settings.optimize)

    def _links(
        self, placement: Partitioner, serializer: Serializer | None, *others: Node[Any]
    ) -> list[Dependency]:
        optimize = self._driver.env.settings.optimize
        return [link_by_key(node, placement, serializer, optimize) for node in (self.node, *others)]

    def _cogroup(self, others: Sequence[Any], wanted: Partitions, serializer: Serializer | None) -> RDD[Any]:
        nodes = [self._node_of(other) for other in others]
        placement = self._placement(wanted, None, *nodes)
        node = Grouped(self._links(placement, serializer, *nodes), placement)
        return self._wrap(node, *nodes, *_asked(wanted, None, serializer))

    def _join(self, other: object, wanted: Partitions, serializer: Serializer | None, join: Join) -> RDD[Any]:
        right = self._node_of(other)
        placement = self._placement(wanted, None, right)
        node = Joined(self._links(placement, serializer, right), placement, join)
        return self._wrap(node, right, *_asked(wanted, None, serializer))

    def partition_by(
        self: Keyed[tuple[K, V]],
        num_partitions: Partitions,
        partition_func: PartitionFunc = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, V]]:
        """Shuffles each pair to its key's partition, so that later steps by key need no shuffle.

        >>> pairs = ctx.parallelize([(0, "a"), (1, "b"), (2, "c")])
        >>> await pairs.partition_by(2, lambda key: key).glom().collect()
        [[(0, 'a'), (2, 'c')], [(1, 'b')]]
        """
        node = self._placed(self._placement(num_partitions, partition_func), None, serializer)
        return self._wrap(node, *_asked(num_partitions, partition_func, serializer))

    def combine_by_key(
        self: Keyed[tuple[K, V]],
        create_combiner: Callable[[V], C],
        merge_value: Callable[[C, V], C],
        merge_combiners: Callable[[C, C], C],
        num_partitions: Partitions = None,
        partition_func: PartitionFunc = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, C]]:
        """Combines each key's values, before the shuffle and after it. One combined value must fit in memory.

        >>> pairs = ctx.parallelize([("a", 1), ("a", 2)])
        >>> await pairs.combine_by_key(str, lambda text, n: text + str(n), lambda a, b: a + b).collect()
        [('a', '12')]
        """
        plain_functions(
            create_combiner=create_combiner, merge_value=merge_value, merge_combiners=merge_combiners
        )
        functions = create_combiner, merge_value, merge_combiners
        return self._combine(Aggregator(*functions), num_partitions, partition_func, serializer, *functions)

    def reduce_by_key(
        self: Keyed[tuple[K, V]],
        func: Callable[[V, V], V],
        num_partitions: Partitions = None,
        partition_func: PartitionFunc = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, V]]:
        """Merges each key's values, in order, with an associative function. It shuffles.

        >>> from operator import add
        >>> sorted(await ctx.parallelize([("a", 1), ("b", 5), ("a", 2)]).reduce_by_key(add).collect())
        [('a', 3), ('b', 5)]
        """
        plain_functions(func=func)
        return self._combine(Aggregator(None, func, func), num_partitions, partition_func, serializer, func)

    def aggregate_by_key(
        self: Keyed[tuple[K, V]],
        zero_value: C,
        seq_func: Callable[[C, V], C],
        comb_func: Callable[[C, C], C],
        num_partitions: Partitions = None,
        partition_func: PartitionFunc = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, C]]:
        """Adds each key's values to its own copy of `zero_value`, and merges the partial results.

        >>> pairs = ctx.parallelize([("a", 1), ("a", 1), ("a", 2)])
        >>> await pairs.aggregate_by_key(set(), lambda seen, n: seen | {n}, set.union).collect()
        [('a', {1, 2})]
        """
        plain_functions(seq_func=seq_func, comb_func=comb_func)
        aggregator = Aggregator(StartingFrom(zero_value, seq_func), seq_func, comb_func)
        arguments = copy.deepcopy(zero_value), seq_func, comb_func
        return self._combine(aggregator, num_partitions, partition_func, serializer, *arguments)

    def fold_by_key(
        self: Keyed[tuple[K, V]],
        zero_value: V,
        func: Callable[[V, V], V],
        num_partitions: Partitions = None,
        partition_func: PartitionFunc = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, V]]:
        """`aggregate_by_key` with one function. `zero_value` must be neutral, as it may be used many times.

        >>> await ctx.parallelize([("a", 3), ("a", 7)]).fold_by_key(0, max).collect()
        [('a', 7)]
        """
        return self.aggregate_by_key(
            zero_value, func, func, num_partitions, partition_func, serializer=serializer
        )

    def group_by_key(
        self: Keyed[tuple[K, V]],
        num_partitions: Partitions = None,
        partition_func: PartitionFunc = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, Sequence[V]]]:
        """Each key's values, in order: a list, or a sequence on disk if they had to spill.

        >>> await ctx.parallelize([("a", 1), ("a", 2)]).group_by_key().collect()
        [('a', [1, 2])]
        """
        placement = self._placement(num_partitions, partition_func)
        node = Grouped(self._links(placement, serializer), placement)
        return self._wrap(node, *_asked(num_partitions, partition_func, serializer))

    def group_by(
        self,
        f: Callable[[T_co], K],
        num_partitions: Partitions = None,
        partition_func: PartitionFunc = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, Sequence[T_co]]]:
        """`key_by(f)`, then `group_by_key`.

        >>> sorted(await ctx.range(5).group_by(lambda n: n % 2).collect())
        [(0, [0, 2, 4]), (1, [1, 3])]
        """
        pairs: RDD[Any] = self.key_by(f)
        groups = pairs.group_by_key(num_partitions, partition_func, serializer=serializer)
        return self._wrap(groups.node, f, *_asked(num_partitions, partition_func, serializer))

    def distinct(self, num_partitions: int | None = None) -> RDD[T_co]:
        """The first of each set of equal records, which must be usable as keys. It shuffles.

        >>> sorted(await ctx.parallelize([2, 1, 2]).distinct().collect())
        [1, 2]
        """
        firsts = self.map(pair_functions.as_key).reduce_by_key(pair_functions.first_of, num_partitions)
        return self._wrap(firsts.keys().node, num_partitions)

    def cogroup(
        self: Keyed[tuple[K, V]],
        other: RDD[tuple[K, W]],
        num_partitions: Partitions = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, tuple[Sequence[V], Sequence[W]]]]:
        """For each key of either RDD, its values in this one and its values in the other.

        >>> await ctx.parallelize([("a", 1)]).cogroup(ctx.parallelize([("a", 2), ("a", 3)])).collect()
        [('a', ([1], [2, 3]))]
        """
        return self._cogroup([other], num_partitions, serializer)

    def group_with(
        self: Keyed[tuple[K, Any]], other: RDD[tuple[K, Any]], *others: RDD[tuple[K, Any]]
    ) -> RDD[tuple[K, tuple[Sequence[Any], ...]]]:
        """`cogroup` over any number of RDDs.

        >>> pairs = ctx.parallelize([("a", 1)])
        >>> await pairs.group_with(pairs, ctx.empty_rdd()).collect()
        [('a', ([1], [1], []))]
        """
        return self._cogroup([other, *others], None, None)

    def join(
        self: Keyed[tuple[K, V]],
        other: RDD[tuple[K, W]],
        num_partitions: Partitions = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, tuple[V, W]]]:
        """A row for each pair of values that share a key. A side that is already in place is not shuffled.

        `other` is put in a table and this RDD streams past it, so `other` should be the smaller.

        >>> await ctx.parallelize([("a", 1), ("b", 2)]).join(ctx.parallelize([("a", "x")])).collect()
        [('a', (1, 'x'))]
        """
        return self._join(other, num_partitions, serializer, Join())

    def left_outer_join(
        self: Keyed[tuple[K, V]],
        other: RDD[tuple[K, W]],
        num_partitions: Partitions = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, tuple[V, W | None]]]:
        """`join`, keeping this RDD's unmatched pairs with None beside them.

        >>> await ctx.parallelize([("b", 2)]).left_outer_join(ctx.parallelize([("a", "x")])).collect()
        [('b', (2, None))]
        """
        return self._join(other, num_partitions, serializer, Join(keeps_left=True))

    def right_outer_join(
        self: Keyed[tuple[K, V]],
        other: RDD[tuple[K, W]],
        num_partitions: Partitions = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, tuple[V | None, W]]]:
        """`join`, keeping the other RDD's unmatched pairs with None beside them.

        >>> await ctx.parallelize([("b", 2)]).right_outer_join(ctx.parallelize([("a", "x")])).collect()
        [('a', (None, 'x'))]
        """
        return self._join(other, num_partitions, serializer, Join(keeps_right=True))

    def full_outer_join(
        self: Keyed[tuple[K, V]],
        other: RDD[tuple[K, W]],
        num_partitions: Partitions = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, tuple[V | None, W | None]]]:
        """`join`, keeping the unmatched pairs of both sides.

        >>> sorted(await ctx.parallelize([("b", 2)]).full_outer_join(ctx.parallelize([("a", "x")])).collect())
        [('a', (None, 'x')), ('b', (2, None))]
        """
        return self._join(other, num_partitions, serializer, Join(keeps_left=True, keeps_right=True))

    def subtract_by_key(
        self: Keyed[tuple[K, V]], other: RDD[tuple[K, Any]], num_partitions: Partitions = None
    ) -> RDD[tuple[K, V]]:
        """The pairs whose key is not in the other RDD.

        >>> await ctx.parallelize([("a", 1), ("b", 2)]).subtract_by_key(ctx.parallelize([("a", 9)])).collect()
        [('b', 2)]
        """
        kept = self._cogroup([other], num_partitions, None).flat_map_values(pair_functions.only_left)
        return self._wrap(kept.node, other.node, *_asked(num_partitions, None, None))

    def subtract(self, other: RDD[Any], num_partitions: int | None = None) -> RDD[T_co]:
        """The records that are not in the other RDD, with their duplicates. It shuffles.

        >>> await ctx.parallelize([1, 1, 2]).subtract(ctx.parallelize([2])).collect()
        [1, 1]
        """
        unwanted = self._rdd_of(self._node_of(other)).map(pair_functions.as_key)
        kept = self.map(pair_functions.as_both).subtract_by_key(unwanted, num_partitions).values()
        return self._wrap(kept.node, other.node, num_partitions)

    def intersection(self, other: RDD[Any]) -> RDD[T_co]:
        """The records that are in both RDDs, once each. It shuffles.

        >>> await ctx.parallelize([1, 2, 2]).intersection(ctx.parallelize([2, 3])).collect()
        [2]
        """
        theirs = self._rdd_of(self._node_of(other)).map(pair_functions.as_key)
        shared = self.map(pair_functions.as_key).cogroup(theirs).filter(pair_functions.in_both).keys()
        return self._wrap(shared.node, other.node)

    def sort_by_key(
        self: Keyed[tuple[K, V]],
        ascending: bool = True,
        num_partitions: int | None = None,
        keyfunc: Callable[[K], Any] | None = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, V]]:
        """Sorts by key, or by `keyfunc(key)`, across partitions. It is stable, and computes its input once.

        >>> await ctx.parallelize([("b", 1), ("a", 2), ("b", 0)]).sort_by_key().collect()
        [('a', 2), ('b', 1), ('b', 0)]
        """
        count = self._driver.env.default_parallelism if num_partitions is None else num_partitions
        ranges = RangePartitioner(count, ascending=ascending, key=keyfunc)
        ordered = self.repartition_and_sort_within_partitions(
            ranges, None, ascending, keyfunc, serializer=serializer
        )
        if keyfunc is not None:  # It may part equal keys, as `str` does 1 and 1.0.
            ordered.node.partitioner = None
        return self._wrap(ordered.node, ascending, num_partitions, keyfunc, serializer)

    def sort_by(
        self,
        keyfunc: Callable[[T_co], Any],
        ascending: bool = True,
        num_partitions: int | None = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[T_co]:
        """Sorts the records by `keyfunc(record)`. It is stable.

        >>> await ctx.parallelize(["ccc", "a", "bb"]).sort_by(len, ascending=False).collect()
        ['ccc', 'bb', 'a']
        """
        pairs: RDD[Any] = self.key_by(keyfunc)
        ordered = pairs.sort_by_key(ascending, num_partitions, serializer=serializer).values()
        return self._wrap(ordered.node, ascending, num_partitions, keyfunc, serializer)._typed_like(self)

    def repartition_and_sort_within_partitions(
        self: Keyed[tuple[K, V]],
        num_partitions: Partitions = None,
        partition_func: PartitionFunc = None,
        ascending: bool = True,
        keyfunc: Callable[[K], Any] | None = None,
        *,
        serializer: Serializer | None = None,
    ) -> RDD[tuple[K, V]]:
        """`partition_by`, with each partition sorted by key.

        >>> pairs = ctx.parallelize([(3, "a"), (2, "b"), (1, "c")])
        >>> await pairs.repartition_and_sort_within_partitions(2, lambda key: key).glom().collect()
        [[(2, 'b')], [(1, 'c'), (3, 'a')]]
        """
        if not isinstance(ascending, bool):
            raise TypeError(
                f"ascending must be True or False, not {ascending!r}; a function goes in keyfunc="
            )
        if keyfunc is not None:
            plain_functions(keyfunc=keyfunc)
        placement, ordering = self._placement(num_partitions, partition_func), KeyOrdering(ascending, keyfunc)
        node = Shuffled(self.node, placement, ordering=ordering, serializer=serializer)
        return self._wrap(node, ascending, keyfunc, *_asked(num_partitions, partition_func, serializer))
