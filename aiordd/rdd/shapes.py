"""Transformations that select, combine or repartition records, whatever they hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, TypeVar

from aiordd.core.arguments import plain_functions, whole_number
from aiordd.nodes.io.cache import Snapshot
from aiordd.nodes.narrow.piped import Piped
from aiordd.nodes.narrow.reshaping import Chunks, Numbered
from aiordd.nodes.narrow.sampling import Band, Resample, SampleByKey, check_fraction, fixed_seed
from aiordd.nodes.narrow.union import Coalesce, Union
from aiordd.nodes.narrow.zip import Cartesian, Zip
from aiordd.nodes.wide.shuffled import Repartitioned
from aiordd.rdd.base import T_co
from aiordd.rdd.steps import Steps

if TYPE_CHECKING:
    from aiordd.rdd import RDD

K = TypeVar("K")
U = TypeVar("U")
V = TypeVar("V")


class Shapes(Steps[T_co]):
    def glom(self) -> RDD[list[T_co]]:
        """Each partition as one list, which must fit in memory.

        >>> await ctx.range(4, num_slices=2).glom().collect()
        [[0, 1], [2, 3]]
        """
        return self._wrap(Chunks(self.node, None))

    def key_by(self, f: Callable[[T_co], K]) -> RDD[tuple[K, T_co]]:
        """Pairs each record with the key that `f` gives it.

        >>> await ctx.parallelize(["ab", "c"]).key_by(len).collect()
        [(2, 'ab'), (1, 'c')]
        """
        plain_functions(f=f)
        return self._step("key_by", f, {})

    def keys(self: Shapes[tuple[K, Any]]) -> RDD[K]:
        """The key of each pair.

        >>> await ctx.parallelize([("a", 1)]).keys().collect()
        ['a']
        """
        return self._wrap(self._step("keys", bool, {}).node)

    def values(self: Shapes[tuple[Any, V]]) -> RDD[V]:
        """The value of each pair.

        >>> await ctx.parallelize([("a", 1)]).values().collect()
        [1]
        """
        return self._wrap(self._step("values", bool, {}).node)

    def union(self, other: RDD[U]) -> RDD[T_co | U]:
        """This RDD's partitions and then the other's, with duplicates. Also written `a + b`.

        >>> await ctx.range(2).union(ctx.range(2)).collect()
        [0, 1, 0, 1]
        """
        return self._wrap(Union([self.node, self._node_of(other)]), other.node)._typed_like(self, other)

    def __add__(self, other: RDD[U]) -> RDD[T_co | U]:
        return self.union(other)

    def zip(self, other: RDD[U]) -> RDD[tuple[T_co, U]]:
        """Pairs records by position. Both need the same number of partitions, and of records in each.

        >>> numbers = ctx.range(3)
        >>> await numbers.zip(numbers.map(str)).collect()
        [(0, '0'), (1, '1'), (2, '2')]
        """
        return self._wrap(Zip(self.node, self._node_of(other)), other.node)

    def zip_with_index(self) -> RDD[tuple[T_co, int]]:
        """Pairs each record with its position. The first action on it also counts the partitions.

        >>> await ctx.parallelize("ab", 2).zip_with_index().collect()
        [('a', 0), ('b', 1)]
        """
        return self._wrap(Numbered(self.node, consecutive=True))

    def zip_with_unique_id(self) -> RDD[tuple[T_co, int]]:
        """Pairs each record with an id, without counting first: partition k of n has k, k + n, and so on.

        >>> await ctx.parallelize("abcd", 2).zip_with_unique_id().collect()
        [('a', 0), ('b', 2), ('c', 1), ('d', 3)]
        """
        return self._wrap(Numbered(self.node, consecutive=False))

    def cartesian(self, other: RDD[U]) -> RDD[tuple[T_co, U]]:
        """Every pair of a record from this RDD and one from the other.

        >>> await ctx.range(2, num_slices=1).cartesian(ctx.parallelize("ab", 1)).collect()
        [(0, 'a'), (0, 'b'), (1, 'a'), (1, 'b')]
        """
        return self._wrap(Cartesian(self.node, self._node_of(other)), other.node)

    def coalesce(self, num_partitions: int, shuffle: bool = False) -> RDD[T_co]:
        """Joins neighbouring partitions down to `num_partitions`, in order. With `shuffle`, `repartition`.

        >>> await ctx.range(4, num_slices=4).coalesce(2).glom().collect()
        [[0, 1], [2, 3]]
        """
        count = whole_number("num_partitions", num_partitions)
        node = Repartitioned(self.node, count) if shuffle else Coalesce(self.node, count)
        return self._wrap(node, count, bool(shuffle))._typed_like(self)

    def repartition(self, num_partitions: int) -> RDD[T_co]:
        """Spreads the records evenly over `num_partitions`, by a shuffle.

        >>> await ctx.range(6, num_slices=1).repartition(3).glom().map(len).collect()
        [2, 2, 2]
        """
        return self.coalesce(num_partitions, shuffle=True)

    def sample(self, with_replacement: bool, fraction: float, seed: int | None = None) -> RDD[T_co]:
        """Takes each record with probability `fraction`; with replacement, that many times on average.

        Every action on the result sees the same records: after an async, thread or random step, they are
        kept on disk. Only `take` or a stream of a source that may be endless draws anew.

        >>> 400 < await ctx.range(1000).sample(False, 0.5, seed=1).count() < 600
        True
        """
        check_fraction(fraction, with_replacement)
        arguments = with_replacement, float(fraction), seed
        if with_replacement:
            return self._wrap(Resample(self.node, fraction, fixed_seed(seed)), *arguments)._typed_like(self)
        return self._wrap(Band(self.node, 0, fraction, fixed_seed(seed)), *arguments)._typed_like(self)

    def sample_by_key(
        self: Shapes[tuple[K, V]],
        with_replacement: bool,
        fractions: Mapping[K, float],
        seed: int | None = None,
    ) -> RDD[tuple[K, V]]:
        """`sample`, with a fraction for each key.

        >>> await ctx.parallelize([("a", 1), ("b", 2)]).sample_by_key(False, {"a": 1, "b": 0}).collect()
        [('a', 1)]
        """
        for fraction in fractions.values():
            check_fraction(fraction, with_replacement)
        node = SampleByKey(self.node, with_replacement, fractions, fixed_seed(seed))
        return self._wrap(node, with_replacement, dict(fractions), seed)

    def random_split(self, weights: Sequence[float], seed: int | None = None) -> list[RDD[T_co]]:
        """Splits the records at random, in proportion to `weights`. Each record is in exactly one part.

        For that, this RDD is computed once, and kept on disk while any part lives.

        >>> train, test = ctx.range(100).random_split([4, 1], seed=1)
        >>> await train.count() + await test.count()
        100
        """
        if not all(0 <= weight < float("inf") for weight in weights) or not sum(weights):
            raise ValueError(f"weights must be 0 or more, and not all 0; not {weights!r}")
        shared_seed, totals = fixed_seed(seed), [0, *accumulate(weights)]
        edges = pairwise(total / totals[-1] for total in totals)
        # The seed as drawn, since a part saved by another run would overlap this run's other parts.
        whole = Snapshot(self.node, "always")
        return [
            self._wrap(Band(whole, *edge, shared_seed), *edge, shared_seed)._typed_like(self)
            for edge in edges
        ]

    def pipe(
        self, command: str | Sequence[str], env: Mapping[str, str] | None = None, check_code: bool = True
    ) -> RDD[str]:
        """Writes each partition to a command as lines of UTF-8, and gives the lines that it prints.

        A string is split as a shell would split it, but no shell runs it. `env` adds to the environment.

        >>> await ctx.parallelize(["a", "b"]).pipe("tr a-z A-Z").collect()
        ['A', 'B']
        """
        node = Piped(self.node, command, env, check_code)
        words = command if isinstance(command, str) else list(command)
        return self._wrap(node, words, sorted((env or {}).items()), bool(check_code))
