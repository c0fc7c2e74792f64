"""A web app that hands its slow work to a worker, and never blocks its event loop."""

import asyncio
from collections import Counter

from fastapi import FastAPI, HTTPException, Response
from pydantic import BaseModel

from potatoq import Potatoq, exceptions

app = Potatoq("reports")  # on a SQLite file beside this one, unless CELERY_BROKER_URL names a broker
api = FastAPI()


class Document(BaseModel):
    text: str


@app.task(store_result=True)
async def count_words(text: str) -> dict[str, int]:
    return await asyncio.to_thread(lambda: dict(Counter(text.lower().split())))


@api.post("/reports", status_code=202)
async def start_report(document: Document) -> dict[str, str]:
    try:
        result = await count_words.adelay(document.text)
    except exceptions.PublishError:
        raise HTTPException(503, "The report was not accepted. Try again.") from None
    return {"id": result.id}


@api.get("/reports/{report_id}")
async def read_report(report_id: str, response: Response, wait: float = 10) -> dict[str, object]:
    result = count_words.AsyncResult(report_id)
    if await asyncio.to_thread(lambda: result.state) == "UNKNOWN":
        raise HTTPException(404, "There is no such report.")
    try:
        return {"words": await result.aget(timeout=min(wait, 60))}
    except exceptions.TimeoutError:
        response.status_code = 202
        return {"words": None}
