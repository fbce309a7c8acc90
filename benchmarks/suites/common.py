"""User functions and checks that several suites share. Every engine calls the same ones."""

from collections import defaultdict
from itertools import pairwise
from operator import itemgetter
from pathlib import Path

first = itemgetter(0)


def parse_pair(line):
    key, value = line.split(",")
    return key, int(value)


def weigh_group(pair):
    """A number that changes if a group is split, merged, or given another's values."""
    return len(pair[1]) * sum(pair[1])


def key_span(pairs):
    """One partition's first key, last key, length, and whether it is in order."""
    pairs = iter(pairs)
    for lowest, _ in pairs:
        previous, count, ordered = lowest, 1, True
        for key, _ in pairs:
            if key < previous:
                ordered = False
            previous = key
            count += 1
        yield lowest, previous, count, ordered


def whole_span(spans):
    """The same over all partitions, wherever the engine put their bounds."""
    ordered = all(span[3] for span in spans) and all(one[1] <= later[0] for one, later in pairwise(spans))
    return spans[0][0], spans[-1][1], sum(span[2] for span in spans), ordered


def lines(folder):
    for path in sorted(Path(folder).iterdir()):
        with path.open() as file:
            yield from file


def totals(pairs):
    sums = defaultdict(int)
    for key, value in pairs:
        sums[key] += value
    return dict(sums)


def groups(pairs):
    values = defaultdict(list)
    for key, value in pairs:
        values[key].append(value)
    return values
