"""Random selections. Each partition has its own seeded generator, so that a retry draws the same."""

import math
import numbers
import random
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

from aiordd.core.batches.pairs import as_pair
from aiordd.core.batches.sharing import shared
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import picked
from aiordd.core.builtin_node import traits
from aiordd.core.keys import dict_keys
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary


def fixed_seed(seed: int | None) -> int:
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be a whole number or None, not {seed!r}")
    return random.SystemRandom().getrandbits(63) if seed is None else int(seed)


def generator(seed: int, index: int) -> random.Random:
    return random.Random(f"{seed}/{index}")


def check_fraction(fraction: Any, with_replacement: bool) -> None:
    if not isinstance(with_replacement, bool):
        raise TypeError(f"with_replacement comes first and must be True or False, not {with_replacement!r}")
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real):
        raise TypeError(f"a fraction must be a number, not {fraction!r}")
    if not 0 <= float(fraction) <= (1e9 if with_replacement else 1):
        raise ValueError(
            f"a fraction must be {'0 or more' if with_replacement else 'from 0 to 1'}, not {fraction}"
        )


def _poisson(mean: float, draw: Callable[[], float]) -> int:
    """How many arrivals at rate 1 fall before `mean`."""
    arrivals, time = 0, -math.log(1 - draw())
    while time < mean:
        arrivals += 1
        time -= math.log(1 - draw())
    return arrivals


class _Sample(Unary[Any]):
    def __init__(self, parent: Node[Any], seed: int) -> None:
        super().__init__(parent, keeps_keys=True)
        self.seed = seed
        self.pins = None if traits(parent).pins == "always" else "if_differing_and_finite"


class Band(_Sample):
    """Keeps the records whose draw is from `low` up to `high`. Bands of one seed do not overlap."""

    passes_columns = True

    def __init__(self, parent: Node[Any], low: float, high: float, seed: int) -> None:
        super().__init__(parent, seed)
        self.low, self.high = low, high

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        draw, low, high = generator(self.seed, split.index).random, self.low, self.high
        async with self.read_with_vectors(split, task) as batches:
            async for batch in batches:
                yield picked(batch, [n for n in range(len(batch)) if low <= draw() < high])


class Resample(_Sample):
    """Samples with replacement: each record comes a Poisson number of times."""

    def __init__(self, parent: Node[Any], mean: float, seed: int) -> None:
        super().__init__(parent, seed)
        self.mean = mean

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        if not self.mean:
            return
        gap = generator(self.seed, split.index).expovariate
        position = gap(self.mean)
        seen = 0
        async with self.read_with_vectors(split, task) as batches:
            async for batch in batches:
                chosen = []
                while position < seen + len(batch):
                    chosen.append(int(position) - seen)
                    position += gap(self.mean)
                seen += len(batch)
                yield shared(list(picked(batch, chosen)))


class SampleByKey(_Sample):
    def __init__(self, parent: Node[Any], replace: bool, fractions: Mapping[Any, float], seed: int) -> None:
        super().__init__(parent, seed)
        self.replace, self.fractions = replace, dict(fractions)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        draw = generator(self.seed, split.index).random
        fractions = dict(zip(dict_keys(list(self.fractions)), self.fractions.values(), strict=True))
        async with self.read(split, task) as batches:
            async for batch in batches:
                keys = [key for key, _ in map(as_pair, batch)]
                try:
                    shares = [fractions[key] for key in dict_keys(keys)]
                except KeyError as error:
                    error.add_note("sample_by_key needs a fraction for every key")
                    raise
                if self.replace:
                    means = zip(batch, shares, strict=True)
                    yield shared([record for record, mean in means for _ in range(_poisson(mean, draw))])
                else:
                    yield list(compress(batch, [draw() < share for share in shares]))
