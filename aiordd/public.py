"""The names that `aiordd` exports. `X as X` tells a type checker so."""

import typing as _typing

from aiordd.actions.statistics import Stats as Stats
from aiordd.actions.streaming import RecordStream as RecordStream
from aiordd.actions.streaming import WindowStream as WindowStream
from aiordd.context import Context as Context
from aiordd.core.dependency import Aggregator as Aggregator
from aiordd.core.dependency import KeyOrdering as KeyOrdering
from aiordd.core.dependency import NarrowDependency as NarrowDependency
from aiordd.core.dependency import OneToOneDependency as OneToOneDependency
from aiordd.core.dependency import RangeDependency as RangeDependency
from aiordd.core.dependency import Serializer as Serializer
from aiordd.core.dependency import ShuffleDependency as ShuffleDependency
from aiordd.core.errors import AiorddError as AiorddError
from aiordd.core.errors import ContextError as ContextError
from aiordd.core.errors import DataLostError as DataLostError
from aiordd.core.errors import JobCancelledError as JobCancelledError
from aiordd.core.errors import RemoteError as RemoteError
from aiordd.core.errors import ResultTooLargeError as ResultTooLargeError
from aiordd.core.errors import ShippingError as ShippingError
from aiordd.core.errors import TooManyErrorsError as TooManyErrorsError
from aiordd.core.errors import WorkerLostError as WorkerLostError
from aiordd.core.node import Dependency as Dependency
from aiordd.core.node import Node as Node
from aiordd.core.node import RunJob as RunJob
from aiordd.core.node_state import Partition as Partition
from aiordd.core.partitioner import HashPartitioner as HashPartitioner
from aiordd.core.partitioner import Partitioner as Partitioner
from aiordd.core.partitioner import RangePartitioner as RangePartitioner
from aiordd.core.task import InputFile as InputFile
from aiordd.core.task import Metrics as Metrics
from aiordd.core.task import TaskContext as TaskContext
from aiordd.driver.groups import JobGroup as JobGroup
from aiordd.driver.submissions import Submission as Submission
from aiordd.executors.ray.executor import RayExecutor as RayExecutor
from aiordd.formats import File as File
from aiordd.formats import FileChangedError as FileChangedError
from aiordd.formats import FileFormatError as FileFormatError
from aiordd.formats import FileInputFormat as FileInputFormat
from aiordd.formats import FileSplit as FileSplit
from aiordd.formats import InputFormat as InputFormat
from aiordd.formats import OutputFormat as OutputFormat
from aiordd.formats import TextInputFormat as TextInputFormat
from aiordd.formats import UnfinishedOutputError as UnfinishedOutputError
from aiordd.nodes.calls.limit import Limit as Limit
from aiordd.nodes.calls.limit import RetryAfter as RetryAfter
from aiordd.nodes.calls.memo.errors import MemoError as MemoError
from aiordd.nodes.calls.memo.memo import Memo as Memo
from aiordd.nodes.narrow.piped import PipeError as PipeError
from aiordd.rdd import RDD as RDD
from aiordd.rdd.windows import Window as Window
from aiordd.shipping.accumulator import Accumulator as Accumulator
from aiordd.shipping.broadcast import Broadcast as Broadcast
from aiordd.shipping.resource import Resource as Resource
from aiordd.shipping.resource import resource as resource
from aiordd.watching.events import Event as Event
from aiordd.watching.events import EventStream as EventStream
from aiordd.watching.info import Failure as Failure
from aiordd.watching.info import FeedInfo as FeedInfo
from aiordd.watching.info import JobInfo as JobInfo
from aiordd.watching.info import StageInfo as StageInfo
from aiordd.watching.info import StepInfo as StepInfo
from aiordd.watching.info import TaskInfo as TaskInfo
from aiordd.watching.info import WorkerInfo as WorkerInfo

if not _typing.TYPE_CHECKING:  # A type checker cannot read a computed list, and would take it to be empty.
    __all__ = [name for name in dir() if not name.startswith("_")]
