"""An upload service with a guard in its own process. It needs fastapi, python-multipart and uvicorn.

    GUARD=guard.safetensors uvicorn upload_service:app --workers 2

It starts in shadow mode, which logs and refuses nothing. Set BLOCK=1 to refuse flagged or disputed uploads.
Put a proxy in front of it to limit the size and the rate of requests.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request, UploadFile

import depthguard as dg

# A guard loads a hub model by itself. Give any other model as a second argument.
guard = dg.Guard.load(os.environ["GUARD"])
logged = dg.LoggedGuard(guard, os.environ.get("GUARD_LOG", "log"), monitor=True)
blocks = os.environ.get("BLOCK") == "1"


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    with logged:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/uploads")
def upload(file: UploadFile, request: Request) -> dict[str, int | str]:
    """Not async, so that FastAPI runs the check in a thread."""
    client = request.client.host if request.client else None  # an account's id is better

    try:
        verdicts = logged.check(file.file, client, name=file.filename)
    except dg.DepthguardError:
        raise HTTPException(400, "this file cannot be read as an image") from None

    # A guard that was fitted without labels disputes nothing.
    is_disputed = verdicts.disputed is not None and verdicts.disputed[0]

    # The sender learns neither the score, nor what refused the file.
    if blocks and (verdicts.flagged[0] or is_disputed or verdicts.probing[0]):
        raise HTTPException(422, "this image needs a review")

    label = int(verdicts.label[0])
    return {"class": label if verdicts.class_name is None else verdicts.class_name[0]}
