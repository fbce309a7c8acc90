"""Piping partitions through commands."""

import subprocess

import pytest

import aiordd


async def test_each_partition_gets_its_own_process(ctx):
    counts = ctx.range(4, num_slices=1) + ctx.range(0, num_slices=1) + ctx.range(1, num_slices=1)
    assert await counts.pipe("wc -l").map(int).collect() == [4, 0, 1]


async def test_records_go_as_lines_of_text(ctx):
    records = ["naïve ☃", "", 7, ("a", None), "ended\n", "a\u2028b\x0c", " x "]
    expected = ["naïve ☃", "", "7", "('a', None)", "ended", "a\u2028b\x0c", " x "]
    assert await ctx.parallelize(records, 1).pipe("cat").collect() == expected


async def test_no_shell_runs_the_command(ctx):
    one = ctx.range(1, num_slices=1)
    assert await one.pipe("printf '%s\\n' 'a b' $HOME ; * |").collect() == ["a b", "$HOME", ";", "*", "|"]
    assert await one.pipe(["printf", "%s", "no 'line' end"]).collect() == ["no 'line' end"]


async def test_env_adds_to_the_environment(ctx):
    command = ["sh", "-c", 'echo "$GREETING" "${PATH:+has a path}" "${map_input_file-no file}"']
    lines = await ctx.range(1, num_slices=1).pipe(command, {"GREETING": "hi"}).collect()
    assert lines == ["hi has a path no file"]


async def test_far_more_than_a_pipe_holds_flows_both_ways(ctx):
    lines = ctx.range(3000, num_slices=1).map(lambda n: "é" * 500)
    noisy = ["sh", "-c", "head -c 300000 /dev/zero >&2; cat"]
    assert await lines.pipe(noisy).count_by_value() == {"é" * 500: 3000}
    assert await ctx.parallelize(["x" * 500_000], 1).pipe("cat").map(len).collect() == [500_000]


async def test_output_comes_before_the_input_ends(ctx):
    assert await ctx.range(10**15, num_slices=1).pipe("cat").take(2) == ["0", "1"]


async def test_a_command_may_stop_reading(ctx):
    assert await ctx.range(10**15, num_slices=1).pipe("head -n 2").collect() == ["0", "1"]


async def test_a_failed_command_fails_the_job_with_its_stderr(ctx):
    failing = ["sh", "-c", "echo partial; echo 'no such table' >&2; exit 3"]
    one = ctx.range(1, num_slices=1)
    with pytest.raises(aiordd.PipeError, match="sh exited with status 3: no such table") as caught:
        await one.pipe(failing).collect()
    assert isinstance(caught.value, subprocess.CalledProcessError)
    assert (caught.value.returncode, caught.value.cmd) == (3, failing)
    assert await one.pipe(failing, check_code=False).collect() == ["partial"]


async def test_a_missing_command_is_named(ctx):
    with pytest.raises(FileNotFoundError, match="no-such-command"):
        await ctx.range(1).pipe("no-such-command").collect()


async def test_output_that_is_not_utf8_fails_the_job(ctx):
    with pytest.raises(UnicodeDecodeError):
        await ctx.range(1).pipe(["printf", r"caf\351\n"]).collect()


@pytest.mark.parametrize("kind", [KeyError, BrokenPipeError])
async def test_a_late_error_in_the_input_is_not_taken_for_its_end(ctx, kind):
    def fail_late(n):
        if n == 50_000:
            raise kind("mine")
        return n

    with pytest.raises(kind, match="mine"):
        await ctx.range(60_000, num_slices=1).map(fail_late).pipe("cat", check_code=False).count()
