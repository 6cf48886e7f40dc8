"""The routes, and running them until a signal."""

import asyncio
import concurrent.futures
import contextlib
import json
import logging
import signal
import socket
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from classifier.data import samples
from classifier.data.images import formats
from classifier.errors import RunError, UserError, spell_arguments_as_flags
from classifier.evaluation.answers import answers_of
from classifier.evaluation.pictures import data_url
from classifier.runtime.hardware import usable_cpus
from classifier.serving.predictor import Predictor, Result, Work
from classifier.serving.server import requests, tf_serving
from classifier.serving.server.batcher import Batcher, Full
from classifier.serving.server.hosts import Hosts
from classifier.serving.server.requests import Upload

log = logging.getLogger(__name__)
MOST_REQUESTS = 64  # under way


class Service:
    """Answers requests with one model."""

    def __init__(self, predictor: Predictor, version: int) -> None:
        self.version = version
        self.predictor, self.model, self.batcher = predictor, predictor.model, Batcher()
        self._readers = concurrent.futures.ThreadPoolExecutor(min(usable_cpus(), 4), "reading")
        self._under_way = 0
        self.model.require_classes()
        blank = samples.as_png(np.zeros((8, 8, 3), np.uint8))
        self.example_outputs = self.model.answer([blank])  # this also takes the slow first call

    async def predict(self, request: Request, top_k: int = 1, explain: bool = False) -> Response:
        with self._admitted():
            if odd := request.query_params.keys() - {"top_k", "explain"}:
                raise UserError(f"{min(odd)}: is not known. Use top_k or explain.")
            self.predictor.check_top_k(top_k)
            uploads = await requests.uploads_of(request)
            rows = await self._results(self._explained if explain else self._outputs, uploads)
        results = []
        for (name, *_), row in zip(uploads, rows, strict=True):
            more = {"heatmap": row.pop("heatmap")} if explain else {}
            (answer,) = answers_of(self.model.task, {key: [x] for key, x in row.items()}, top_k)
            more |= {"text": self.model.task.presentation.line(answer).strip()} if explain else {}
            results.append({"path": name} | answer | more)
        return _json(results)

    async def predict_as_tf_serving(self, request: Request, path: str) -> Response:
        tf_serving.model_name(path, self.version)
        with self._admitted():
            body = await requests.body_of(request)
            uploads, is_in_rows = await self._aside(requests.instances_of, body)
            found = await self._results(self._outputs, uploads)
        rows = [{key: _plain(value) for key, value in row.items()} for row in found]
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        if len(columns) == 1:  # a lone output has no name
            return _json({"predictions" if is_in_rows else "outputs": columns.popitem()[1]})
        return _json({"predictions": rows} if is_in_rows else {"outputs": columns})

    async def describe_as_tf_serving(self, path: str) -> Response:
        model = path.removesuffix("/metadata")
        name = tf_serving.model_name(model, self.version)
        if model == path:
            return _json(tf_serving.status(self.version))
        return _json(tf_serving.metadata(name, self.version, self.example_outputs))

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        if self._under_way >= MOST_REQUESTS:
            raise Full
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    async def _aside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._readers, function, *arguments)

    async def _results(self, work: Work, uploads: list[Upload]) -> list[Result]:
        files = await self._aside(requests.checked, uploads, self.model.preprocessing.pixel_options)
        results = await self.batcher.results(work, files)
        for (name, *_), result in zip(uploads, results, strict=True):
            shown = name or "the body"
            if "error" in result:
                raise HTTPException(400, f"{shown}: {result['error']}")
            if failure := result.get("failure"):
                trace = "".join(traceback.format_exception(failure)).rstrip()
                log.error(f"the model failed on {shown[:200]!r}:\n{trace}")
                raise HTTPException(500, f"the model failed on {shown}. See the server's log.")
        return results

    def _outputs(self, files: list[bytes]) -> list[Result]:
        outputs = self.model.answer(files)
        if not np.isfinite(outputs[self.model.task.answer_name]).all():
            raise RunError("the model's outputs are not finite.")
        return [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]

    def _explained(self, files: list[bytes]) -> list[Result]:
        """Adds `heatmap`, which is None if the model has none or TensorFlow is missing."""
        try:
            explainer = self.predictor.explainer
            maps: list[str | None] = [data_url(explainer.picture(file), "jpeg") for file in files]
        except (UserError, ImportError):
            maps = [None] * len(files)
        return [row | {"heatmap": x} for row, x in zip(self._outputs(files), maps, strict=True)]


def make_app(predictor: Predictor, page: str, hosts: Hosts, version: int) -> ASGIApp:
    service = Service(predictor, version)
    app = FastAPI(openapi_url=None)  # whose pages load scripts from elsewhere
    app.post("/predict")(service.predict)
    app.post("/v1/models/{path:path}:predict")(service.predict_as_tf_serving)
    app.get("/v1/models/{path:path}")(service.describe_as_tf_serving)
    facts = {"status": "ok", "task": service.model.task.name, "class_names": predictor.class_names}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return _json(facts)

    @app.get("/")
    async def front() -> Response:
        return HTMLResponse(page.encode(errors="replace"))

    for kind in (AnyHTTPException, UserError, Full, RequestValidationError, ClientDisconnect):
        app.exception_handler(kind)(_refusal)

    # `guarded` lets only the allowed origins through, and their pages may read the answers.
    readable = CORSMiddleware(
        app, allow_origin_regex=".*", allow_methods=["GET", "POST"], allow_headers=["*"]
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = hosts.refusal(Headers(scope=scope))
        await (_json({"error": refusal}, 403) if refusal else readable)(scope, receive, send)

    return guarded


def serve(app: ASGIApp, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Until SIGTERM or SIGINT, after which it finishes the requests that are under way."""
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", server_header=False, lifespan="off", ws="none")
    )
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises it again at its end
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    spell_arguments_as_flags(False)  # from here on, errors are about the parameters of a request
    on_ready()
    with formats.decoders_prepared():
        server.run([listener])


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, Full):
        return _json({"error": "the server is busy. Try again."}, 503, {"Retry-After": "1"})
    if isinstance(error, AnyHTTPException):
        return _json({"error": error.detail}, error.status_code)
    if isinstance(error, RequestValidationError):
        return _json({"error": "top_k is a whole number, and explain is true or false."}, 400)
    return _json({"error": str(error)}, 400)


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value.tolist()
