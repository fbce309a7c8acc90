"""Gives each partition its own stream from a random generator that a function names."""

import copy
import random
import sys
from typing import Any

from aiordd.core.imports import if_imported
from aiordd.core.task import current_task

# Names that mark a function as one that draws at random.
DRAWING_NAMES = frozenset({"random", "secrets", "urandom", "uuid1", "uuid4", "default_rng"})


def is_generator(value: object) -> bool:
    numpy = if_imported("numpy.random")
    return isinstance(value, (random.Random, numpy.Generator, numpy.RandomState) if numpy else random.Random)


def reduce(generator: Any, step: int) -> tuple[Any, ...]:
    """`step` tells apart the steps that share a generator, in a way that is the same on every run."""
    if isinstance(generator, random.SystemRandom):
        return type(generator), ()
    for name, attribute in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
        if generator is getattr(sys.modules.get(name), attribute, None):
            return _modules_own, (name, attribute)
    return _for_partition, (generator, step)


def _modules_own(name: str, attribute: str) -> Any:
    __import__(name)
    return getattr(sys.modules[name], attribute)


def _for_partition(generator: Any, step: int) -> Any:
    if (task := current_task.get()) is None:
        return generator
    generator = copy.deepcopy(generator)  # Another object may hold it too.
    if isinstance(generator, random.Random):
        generator.seed(f"{generator.getrandbits(128)}/{step}/{task.partition_id}")
        return generator
    seed = [*generator.bytes(16), step, task.partition_id]
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator
    return type(generator)(type(bits)(seed))
