"""Random pipelines over every operation give what a model of plain lists gives."""

import random

import pipelines
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


@settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(rng=st.randoms(use_true_random=True))
async def test_pipelines_match_the_model(ctx, rng):
    pipeline = pipelines.random_pipeline(ctx, rng)
    await pipelines.check_action(pipeline, rng)
    await pipelines.check_records(pipeline)


@pytest.mark.parametrize("transformation", pipelines.TRANSFORMATIONS, ids=lambda function: function.__name__)
async def test_each_transformation_over_many_batches(pctx, transformation):
    rng = random.Random(transformation.__name__)
    pipeline = pipelines.random_pipeline(pctx, rng, steps=1, size=12_000, transformations=[transformation])
    await pipelines.check_records(pipeline)
