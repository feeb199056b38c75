"""A route plugin, which uses what any ASGI app might."""

import asyncio
import hashlib
from contextlib import aclosing
from typing import Annotated

import numpy as np
from fastapi import FastAPI, Form, UploadFile
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import request_response

from tritoncore.api import Code, InferRequest, Route, ServingError


def routes(server):
    left = []

    async def describe(request):
        return JSONResponse(
            {
                "method": request.method,
                "number": request.path_params["number"],
                "query": request.query_params.multi_items(),
                "tags": request.headers.getlist("x-tag"),
                "client": request.client.host,
                "body": hashlib.sha256(await request.body()).hexdigest(),
            }
        )

    async def remove(request):
        return Response(status_code=204)

    async def shout(request):
        text = np.array([await request.body()], object)
        asked = InferRequest(request.path_params["name"], {"IN": text})
        async with aclosing(server.stream(asked)) as responses:
            return Response((await anext(responses)).outputs["OUT"][0].upper())

    async def endless(request):
        async def ticks():
            try:
                while True:
                    yield b"tick\n"
                    await asyncio.sleep(0.01)
            finally:
                left.append(True)

        return StreamingResponse(ticks())

    async def count_left(request):
        return JSONResponse(len(left))

    async def misbehave(scope, receive, send):
        how = scope["path_params"]["how"]
        if how == "refuse":
            raise ServingError("no such pet", Code.NOT_FOUND)
        headers = {"header": [(b"a", b"b\r\nforged: 1")], "length": [(b"content-length", b"1")]}
        await send({"type": "http.response.start", "status": 200, "headers": headers.get(how, [])})
        if how != "silent":
            await send({"type": "http.response.body", "body": b"abc", "more_body": how == "midway"})

    shop = FastAPI()

    @shop.post("/shop/photos")
    async def add_photo(name: Annotated[str, Form()], photo: UploadFile):
        return {"name": name, "size": len(await photo.read())}

    return [
        Route("/pets/{number:int}", request_response(describe), ["GET", "PUT"]),
        Route("/pets/{number:int}", request_response(remove), ["DELETE"], api="pet-admin"),
        Route("/shout/{name}", request_response(shout), ["POST"]),
        Route("/endless", request_response(endless)),
        Route("/left", request_response(count_left)),
        Route("/misbehave/{how}", misbehave),
        Route("/shop/{rest:path}", shop, ["POST"]),
    ]
