"""A day in a data lake: python data_lake.py

Reads a table of sales, joins today's to a CSV of shops, appends them, and sums the table up in pandas, which
must be installed. The script makes its own data in a temporary folder.
"""

import asyncio
import tempfile
from datetime import date
from pathlib import Path

import pandas
import pyarrow.compute

import aiordd

TODAY = date(2027, 1, 4)


async def make_data(ctx, lake):
    """Three days of sales, in folders such as sales/day=2027-01-01/country=NO, and two CSV files."""
    sales = pandas.DataFrame(
        {"day": date(2027, 1, day), "country": country, "shop": shop, "cents": 100 * number}
        for day in (1, 2, 3)
        for shop, country in [("007", "NO"), ("012", "NO"), ("031", "SE")]
        for number in range(100)
    )
    await ctx.from_arrow(sales).save_as_parquet_file(lake / "sales", partition_by=["day", "country"])
    (lake / "shops.csv").write_text("shop,country\n007,NO\n012,NO\n031,SE\n044,DK\n")
    (lake / "today.csv").write_text("shop,cents\n007,1250\n044,9900\n031,300\n044,100\n")


def by_shop(row):
    return row["shop"], row


def as_sale(pair):
    shop, (receipt, place) = pair
    return {"day": TODAY, "country": place["country"], "shop": shop, "cents": int(receipt["cents"])}


def in_euros(batch):
    """Gets many rows at once, as Arrow columns, so that no row becomes a Python object."""
    return batch.append_column("euros", pyarrow.compute.divide(batch["cents"], 100.0))


async def main(lake):
    async with aiordd.Context() as ctx:
        await make_data(ctx, lake)

        # `day` and `country` come from the folders' names, with the types that they were saved with.
        sales = ctx.parquet_file(lake / "sales")
        print(await sales.filter(lambda sale: sale["country"] == "NO").count(), "sales in Norway so far")

        receipts, shops = ctx.csv_file(lake / "today.csv"), ctx.csv_file(lake / "shops.csv")
        today = receipts.map(by_shop).join(shops.map(by_shop)).map(as_sale)
        # A second run would add these rows again. overwrite="partitions" would replace today's folders.
        await today.save_as_parquet_file(lake / "sales", partition_by=["day", "country"], append=True)

        # An RDD lists its files once, so it takes a new one to see today's.
        sales = ctx.parquet_file(lake / "sales", columns=["day", "country", "cents"])
        table = await sales.map_batches(in_euros, 65_536, format="arrow").to_arrow()

    frame = table.to_pandas()
    print(frame.pivot_table("euros", index="day", columns="country", aggfunc="sum", fill_value=0))


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(Path(folder)))
