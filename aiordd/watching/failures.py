"""An exception as a `Failure`: where it happened, and nothing that it says."""

from traceback import walk_tb

from aiordd.core.application import is_application
from aiordd.core.errors import _CALL_SITE, CallSite, WorkerLostError
from aiordd.watching.info import Failure, JobInfo, StageInfo, line_of, presentable


def failure_of(error: BaseException, job: JobInfo) -> Failure:
    kind = WorkerLostError if isinstance(error, WorkerLostError) else type(error)
    origin, partition, path = vars(error).get(_CALL_SITE, (None, None, None))
    caller = (origin or job.origin).file
    calls = (CallSite(it.f_code.co_name, it.f_code.co_filename, n) for it, n in walk_tb(error.__traceback__))
    # Generated code, such as a fused loop, has a name in angle brackets. So may a prompt's.
    written = (call for call in calls if call.file == caller or not call.file.startswith("<"))
    own = [call for call in written if is_application(call.file, caller)]
    return Failure(
        presentable(kind.__name__),
        origin and _text_of(origin),
        partition,
        path and presentable(path),
        function=presentable(own[0].name) if own else None,
        raised_in=_text_of(own[-1]) if own else None,
    )


def task_failure(
    error: BaseException, job: JobInfo, stage: StageInfo, partition: int, only_file: str | None
) -> Failure:
    """`only_file` is the file that all the task's records come from, if there is one."""
    found = failure_of(error, job)
    suspects = [step for step in stage.steps if step.function]
    if isinstance(error, WorkerLostError):  # A dead worker cannot say which step it was in.
        suspects = [step for step in suspects if step.on not in ("loop", "threads")]
    else:
        suspects = [step for step in suspects if _text_of(step.origin) == found.step]
    if len(suspects) == 1:
        (step,) = suspects
        found = found._replace(step=_text_of(step.origin), function=presentable(step.function or ""))
    return found._replace(
        stage_id=stage.id,
        partition=partition if found.partition is None else found.partition,
        input_file=found.input_file or (only_file and presentable(only_file)),
    )


def _text_of(call: CallSite) -> str:
    return presentable(call.name) + (f" at {line_of(call)}" if call.file else "")
