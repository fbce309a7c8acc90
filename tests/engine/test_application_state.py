"""Functions see the state that the service has, wherever the application's code lives."""

import importlib
import textwrap

import pytest
from probes import run_script

import aiordd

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


async def test_functions_see_an_application_modules_state_and_its_classes_attributes(tmp_path, monkeypatch):
    (tmp_path / "shop_settings.py").write_text("RATES = {}\nclass Defaults:\n    currency = 'EUR'\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("shop_settings")
    monkeypatch.setitem(globals(), "shop_settings", settings)
    settings.RATES["tea"], settings.Defaults.currency = 2, "GBP"

    def through_a_global(item):
        return shop_settings.RATES[item], shop_settings.Defaults.currency  # noqa: F821

    def through_a_closure(item):
        return settings.RATES[item], settings.Defaults.currency

    async with aiordd.Context(workers=1, progress=False) as ctx:
        for function in (through_a_global, through_a_closure):
            assert await ctx.parallelize(["tea"]).map(function).collect() == [(2, "GBP")]


async def test_a_scripts_own_classes_come_home_as_themselves(tmp_path):
    script = """
        import asyncio, dataclasses, enum
        import aiordd

        class Suit(enum.Enum):
            CLUBS = 1
            HEARTS = 2

        @dataclasses.dataclass(frozen=True)
        class Card:
            suit: Suit
            owner: str | None = None

        class Foul(Exception):
            pass

        def foul(card):
            raise Foul(card)

        async def main():
            async with aiordd.Context(workers=2) as ctx:
                cards = ctx.range(8, num_slices=4).map(lambda n: Card(Suit(n % 2 + 1)))
                groups = dict(await cards.group_by(lambda card: card.suit).collect())
                print(all(any(key is suit for key in groups) for suit in Suit))
                print(await cards.distinct().count(), groups[Suit.CLUBS] == [Card(Suit.CLUBS)] * 4)
                try:
                    await cards.map(foul).first()
                except Foul as error:
                    print(error.args == (Card(Suit.CLUBS),))

        asyncio.run(main())
    """
    assert (await run_script(tmp_path, script)).split() == ["True", "2", "True", "True"]
