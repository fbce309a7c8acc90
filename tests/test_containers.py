"""Runs programs as process 1 of namespaces of their own. A folder of plain files stands in for the cgroup."""

import json
import subprocess
import sys
import textwrap
import time

import pytest

pytestmark = pytest.mark.heavy

GB = 1 << 30
PROGRAM = """
import asyncio, json, os, signal, sys, psutil, aiordd

async def main():
    assert os.getpid() == 1
{}

asyncio.run(main())
"""


@pytest.fixture
def contained(tmp_path):
    def contained(body, setup="true", status=0):
        program = PROGRAM.format(textwrap.indent(textwrap.dedent(body), " " * 4))
        namespaces = ["unshare", "--map-root-user", "--mount", "--pid", "--kill-child", "--mount-proc"]
        command = [*namespaces, "sh", "-ec", f'{setup}; exec "$@"', "sh", sys.executable, "-c", program]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else json.loads(done.stdout)

    return contained


def cgroup(membership, files):
    steps = [
        f"printf '{membership}\\n' > cgroup",
        "mount --bind cgroup /proc/1/cgroup",
        "mount -t tmpfs none /sys/fs/cgroup",
    ]
    for name, text in files.items():
        steps += [f"mkdir -p $(dirname /sys/fs/cgroup/{name})", f"echo {text} > /sys/fs/cgroup/{name}"]
    return "; ".join(steps)


V1 = "4:memory:/docker/a\\n3:cpu,cpuacct:/docker/a"


@pytest.mark.parametrize(
    ("membership", "files", "options", "expected"),
    [
        ("0::/", {"memory.max": "max"}, {}, [16, 512]),
        ("0::/", {"memory.max": GB}, {}, [3, 128]),
        ("0::/", {"memory.max": GB, "cpu.max": "150000 100000"}, {}, [2, 256]),
        ("0::/pod/app", {"pod/memory.max": GB, "pod/app/memory.max": "max"}, {"workers": 2}, [2, 256]),
        ("0::/", {"memory.max": GB}, {"memory": "1GB"}, [16, 1024]),
        ("0::/", {"memory.max": GB // 8}, {}, [1, 16]),
        (V1, {"memory/memory.limit_in_bytes": GB}, {}, [3, 128]),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, {}, [16, 512]),
        (V1, {"cpu/cpu.cfs_quota_us": 400_000, "cpu/cpu.cfs_period_us": 100_000}, {}, [4, 512]),
    ],
)
def test_the_defaults_follow_the_containers_limits(contained, membership, files, options, expected):
    body = f"""
        os.sched_getaffinity = lambda _: range(16)
        async with aiordd.Context(executor="inline", **{options}) as ctx:
            budget = await ctx.range(1).map(lambda _: aiordd.TaskContext.get().memory).first()
            print([ctx.default_parallelism, budget * 4 // 3 >> 20])
    """
    assert contained(body, cgroup(membership, files)) == expected


def test_default_workers_spill_and_stay_within_a_gigabyte(contained):
    body = """
        os.sched_getaffinity = lambda _: range(16)
        async with aiordd.Context() as ctx:
            rows = ctx.range(1_200_000, num_slices=3).map(lambda n: (n % 3, f"{n:01000}"))
            assert await rows.group_by_key().map(lambda group: len(group[1])).sum() == 1_200_000
            statuses = [open(f"/proc/{pid}/status").read() for pid in psutil.pids()]
            peaks = [int(status.partition("VmHWM:")[2].split()[0]) << 10 for status in statuses]
            print([sum(peaks), ctx.jobs[-1].metrics.bytes_spilled])
    """
    peak, spilled = contained(body, cgroup("0::/", {"memory.max": GB}))
    assert peak < GB * 3 // 4
    assert spilled


def test_a_read_only_root_needs_only_a_scratch_folder(contained):
    setup = """mkdir -p volume; mount --bind volume volume; unset TMPDIR
        for it in / /tmp /var/tmp .; do mount -o remount,bind,ro "$(findmnt -nfo TARGET -T $it)"; done"""
    body = """
        async with aiordd.Context({}) as ctx:
            rows = ctx.range(100).map(lambda n: (n % 2, n)).reduce_by_key(max).map(lambda p: dict(n=p[1]))
            await rows.save_as_parquet_file("volume/out")
            print(sorted(row["n"] for row in await ctx.parquet_file("volume/out").collect()))
    """
    assert "name it in scratch_dir=" in contained(body.format(""), setup, status=1)
    assert contained(body.format("scratch_dir='volume'"), setup) == [98, 99]


def test_process_1_is_left_no_zombies(contained):
    body = """
        def leave_an_orphan(n):
            if aiordd.TaskContext.get().attempt == 0:
                os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "100")
                os.kill(os.getpid(), signal.SIGKILL)
            return n

        async with aiordd.Context(workers=1) as ctx:
            total = await ctx.range(3).map(leave_an_orphan).sum()
            async with asyncio.timeout(20):
                while len(psutil.pids()) > 2:
                    await asyncio.sleep(0.01)
        print([total, psutil.pids()])
    """
    assert contained(body) == [3, [1]]


SAVE = """
    async with aiordd.Context(executor="inline", scratch_dir=".") as ctx:
        {}
        await ctx.parallelize([{}], 1).save_as_json_lines("out", append=True)
        print(sorted(await ctx.json_lines("out").collect()))
"""


def test_a_restarted_container_finishes_its_commit(contained):
    assert contained(SAVE.format("", 1)) == [1]
    contained(SAVE.format("os.replace = lambda *_: os._exit(9)", 2), status=9)
    time.sleep(0.1)  # Linux gives a process's start only to the nearest 10 ms.
    assert contained(SAVE.format("", 3)) == [1, 2, 3]


def test_the_commit_of_a_live_container_of_the_same_name_is_left_alone(contained):
    # Its marker is newer than this container, which therefore cannot be its restart.
    twin = """os.mkdir("out"); open("out/_COMMITTING", "w").write(json.dumps(dict(
            host=os.uname().nodename, namespace="pid:[1]", pid=1, id="a", time=__import__("time").time(),
            job="a", files={})))"""
    assert "another save is committing" in contained(SAVE.format(twin, 1), status=1)
