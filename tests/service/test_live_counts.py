import json
from pathlib import Path

from websockets.asyncio.client import connect

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


async def test_the_example_pushes_counts_to_every_client(serve):
    async with serve("live_counts:app", folder=EXAMPLES) as service:
        url = f"ws://127.0.0.1:{service.port}/counts"
        async with connect(url, proxy=None):
            pass
        async with connect(url, proxy=None) as one, connect(url, proxy=None) as other:
            for page in ["/home", "/cart", "/home"]:
                assert (await service.client.post("/views", params={"page": page})).status_code == 202
            for client in (one, other):
                while (pushed := json.loads(await client.recv()))["counts"] != {"/home": 2, "/cart": 1}:
                    pass
                assert pushed["end"] - pushed["start"] == 5
    assert "Application shutdown complete" in service.log.read_text()
    assert "Traceback" not in service.log.read_text()
    assert not list(service.scratch.iterdir())
