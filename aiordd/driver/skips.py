"""Counts the records that a job has skipped, over all its tasks."""

import inspect
from collections import Counter

from aiordd.core.errors import TooManyErrorsError, log, redact
from aiordd.core.skipping import ErrorPolicy


class Skips:
    def __init__(self) -> None:
        self.counts: Counter[ErrorPolicy] = Counter()
        self._first_errors: dict[ErrorPolicy, str] = {}

    async def allow(self, policy: ErrorPolicy, record: object, error: Exception) -> None:
        self.counts[policy] += 1
        self._first_errors.setdefault(policy, type(error).__name__)
        if policy.max_errors is not None and self.counts[policy] > policy.max_errors:
            message = f"more than max_errors={policy.max_errors} records failed; the last with {error!r}"
            raise TooManyErrorsError(redact(message)) from error
        if policy.callback is not None and inspect.isawaitable(outcome := policy.callback(record, error)):
            await outcome

    def log(self) -> None:
        for policy, count in self.counts.items():
            if count and policy.callback is None:
                first = self._first_errors[policy]
                log.warning("%s skipped %d records; the first raised %s", policy.origin, count, first)
