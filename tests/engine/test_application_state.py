"""Functions see the state that the service has, wherever the application's code lives."""

import textwrap

import pytest
from probes import run_script

FILES = {
    "__init__.py": "",
    "config.py": "import threading; PRICES, NAMES, config = {}, {}, threading.Lock()",
    "jobs.py": """
        import contextlib, os
        import aiordd
        from shop import config

        RATES = {}
        process = aiordd.resource(lambda: contextlib.nullcontext(os.getpid()))

        class Probe:
            def __call__(self, n):
                return process.value == os.getpid()

        def price(n):
            return config.PRICES[n] * RATES["tax"]

        def describe(n):
            return price(n), config.NAMES[n], price(n)

        async def main():
            config.PRICES[0], config.NAMES[0], RATES["tax"] = 10, "tea", 2
            async with aiordd.Context(workers=1) as ctx:
                print(await ctx.range(1).map(describe).first())
                print(*[await ctx.range(1).map(Probe(), on=on).first() for on in ("workers", "threads")])
    """,
}


@pytest.mark.parametrize("folder", ["src", "lib/site-packages"])
async def test_state_filled_at_start_up_reaches_workers(tmp_path, folder):
    (package := tmp_path / folder / "shop").mkdir(parents=True)
    for name, source in FILES.items():
        (package / name).write_text(textwrap.dedent(source))
    script = f"""
        import asyncio, sys
        sys.path.append({str(package.parent)!r})
        from shop import jobs
        asyncio.run(jobs.main())
    """
    assert await run_script(tmp_path, script) == "(20, 'tea', 20)\nTrue True\n"
