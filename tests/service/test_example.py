import gzip
import json
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


async def test_the_log_service_adds_up_enriches_and_streams(serve, tmp_path):
    entries = [{"customer": n % 50, "status": 200 if n % 7 else 503, "bytes": n} for n in range(5000)]
    lines = [json.dumps(entry) + "\n" for entry in entries]
    (tmp_path / "today.jsonl").write_text("".join(lines[:3000]))
    (tmp_path / "yesterday.jsonl.gz").write_bytes(gzip.compress("".join(lines[3000:]).encode()))
    expected = [
        {
            "customer": customer,
            "name": f"Customer {customer}",
            "requests": 100,
            "errors": sum(entry["status"] == 503 for entry in entries[customer::50]),
            "bytes": sum(entry["bytes"] for entry in entries[customer::50]),
        }
        for customer in range(50)
    ]

    async with serve("profile_service:app") as profiles:
        settings = {"LOGS": f"{tmp_path}/*.jsonl*", "PROFILES_URL": profiles.url, "ADMIN_PASSWORD": "sesame"}
        async with serve("log_service:app", folder=EXAMPLES, no_proxy="127.0.0.1", **settings) as service:
            get = service.client.get
            rows = [json.loads(line) for line in (await get("/usage")).text.splitlines()]
            assert sorted(rows, key=lambda row: row["customer"]) == expected
            assert (await get("/usage/top?count=3")).json() == expected[:-4:-1]

            for path in ("/jobs/", "/jobs/index.json", "/jobs/1", "/jobs/1.json"):
                assert (await get(path, auth=("admin", "wrong"))).status_code == 401
                assert "GET /usage" in (await get(path, auth=("admin", "sesame"))).text
