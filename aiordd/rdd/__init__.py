"""The typed facade. A method checks its arguments, builds a node and wraps it; one file for each family."""

from aiordd.rdd.base import T_co
from aiordd.rdd.windows import Windows


class RDD(Windows[T_co]):
    """A partitioned dataset that is computed only when an action is awaited.

    Transformations are plain methods that return a new RDD. Actions are `async`.

    >>> words = ctx.parallelize(["to be", "or not to be"]).flat_map(str.split)
    >>> await words.count_by_value()
    {'to': 2, 'be': 2, 'or': 1, 'not': 1}
    """
