"""Stands for the other service that the example calls."""

from fastapi import FastAPI

app = FastAPI()


@app.get("/customers/{customer}")
async def profile(customer: int):
    return {"name": f"Customer {customer}"}
