"""The names that `aiordd` exports."""

from aiordd.actions.statistics import Stats
from aiordd.actions.streaming import RecordStream
from aiordd.context import Context
from aiordd.core.dependency import (
    Aggregator,
    KeyOrdering,
    NarrowDependency,
    OneToOneDependency,
    RangeDependency,
    Serializer,
    ShuffleDependency,
)
from aiordd.core.errors import (
    AiorddError,
    ContextError,
    DataLostError,
    JobCancelledError,
    RemoteError,
    ResultTooLargeError,
    ShippingError,
    TooManyErrorsError,
    WorkerLostError,
)
from aiordd.core.node import Dependency, Node, RunJob
from aiordd.core.node_state import Partition
from aiordd.core.partitioner import HashPartitioner, Partitioner, RangePartitioner
from aiordd.core.task import InputFile, Metrics, TaskContext
from aiordd.driver.groups import JobGroup
from aiordd.executors.ray.executor import RayExecutor
from aiordd.formats import (
    File,
    FileChangedError,
    FileFormatError,
    FileInputFormat,
    FileSplit,
    InputFormat,
    OutputFormat,
    TextInputFormat,
    UnfinishedOutputError,
)
from aiordd.nodes.calls.limit import Limit
from aiordd.nodes.narrow.piped import PipeError
from aiordd.rdd import RDD
from aiordd.shipping.accumulator import Accumulator
from aiordd.shipping.broadcast import Broadcast
from aiordd.shipping.resource import Resource, resource
from aiordd.watching.events import Event, EventStream
from aiordd.watching.info import Failure, JobInfo, StageInfo, StepInfo, TaskInfo, WorkerInfo

__all__ = [
    "RDD",
    "Accumulator",
    "Aggregator",
    "AiorddError",
    "Broadcast",
    "Context",
    "ContextError",
    "DataLostError",
    "Dependency",
    "Event",
    "EventStream",
    "Failure",
    "File",
    "FileChangedError",
    "FileFormatError",
    "FileInputFormat",
    "FileSplit",
    "HashPartitioner",
    "InputFile",
    "InputFormat",
    "JobCancelledError",
    "JobGroup",
    "JobInfo",
    "KeyOrdering",
    "Limit",
    "Metrics",
    "NarrowDependency",
    "Node",
    "OneToOneDependency",
    "OutputFormat",
    "Partition",
    "Partitioner",
    "PipeError",
    "RangeDependency",
    "RangePartitioner",
    "RayExecutor",
    "RecordStream",
    "RemoteError",
    "Resource",
    "ResultTooLargeError",
    "RunJob",
    "Serializer",
    "ShippingError",
    "ShuffleDependency",
    "StageInfo",
    "Stats",
    "StepInfo",
    "TaskContext",
    "TaskInfo",
    "TextInputFormat",
    "TooManyErrorsError",
    "UnfinishedOutputError",
    "WorkerInfo",
    "WorkerLostError",
    "resource",
]
