"""Defines the HTTP routes that serve a model."""

import asyncio
import concurrent.futures
import contextlib
import json
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from classifier.data import samples
from classifier.errors import RunError, UserError
from classifier.evaluation.answers import answers_of
from classifier.evaluation.pictures import data_url
from classifier.runtime.hardware import usable_cpus
from classifier.serving.batches import BatchFunction, Result
from classifier.serving.predictor import Predictor
from classifier.serving.server import requests, tf_serving
from classifier.serving.server.batcher import Batcher, ServerBusy
from classifier.serving.server.hosts import Hosts
from classifier.serving.server.requests import Upload

log = logging.getLogger(__name__)
MAX_ACTIVE_REQUESTS = 64


class Service:
    """Answers requests with one model."""

    def __init__(self, predictor: Predictor, version: int) -> None:
        self.version = version
        self.predictor = predictor
        self.model = predictor.model
        self.batcher = Batcher()
        self._reader_pool = concurrent.futures.ThreadPoolExecutor(min(usable_cpus(), 4), "reading")
        self._active_requests = 0
        self.model.require_classes()
        blank = samples.as_png(np.zeros((8, 8, 3), np.uint8))
        self.example_outputs = self.model.answer([blank])  # this also warms the model up

    async def predict(self, request: Request, top_k: int = 1, explain: bool = False) -> Response:
        """Handles `POST /predict`, whose body is one image or a form with several images."""
        with self._request_slot():
            if unknown := request.query_params.keys() - {"top_k", "explain"}:
                raise UserError(
                    f"{min(unknown)}: is not a known query parameter. Use top_k or explain."
                )
            self.predictor.check_top_k(top_k)
            uploads = await requests.uploads_of(request)
            process = self._outputs_with_heatmaps if explain else self._outputs
            rows = await self._run_model(process, uploads)
        task = self.model.task
        results = []
        for upload, row in zip(uploads, rows, strict=True):
            heatmap = row.pop("heatmap", None)
            (answer,) = answers_of(task, {name: [value] for name, value in row.items()}, top_k)
            result = {"path": upload.name} | answer
            if explain:
                result |= {"heatmap": heatmap, "text": task.presentation.line(answer).strip()}
            results.append(result)
        return _json(results)

    async def predict_as_tf_serving(self, request: Request, path: str) -> Response:
        """Handles TensorFlow Serving's `:predict` route, in its row or its columnar format."""
        tf_serving.model_name(path, self.version)  # raises a 404 for a wrong path or version
        with self._request_slot():
            body = await requests.body_of(request)
            uploads, is_row_format = await self._in_reader_thread(requests.instances_of, body)
            results = await self._run_model(self._outputs, uploads)
        rows = [{name: _json_value(value) for name, value in row.items()} for row in results]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        if len(columns) == 1:  # TensorFlow Serving leaves out the name of a model's only output
            return _json({"predictions" if is_row_format else "outputs": columns.popitem()[1]})
        return _json({"predictions": rows} if is_row_format else {"outputs": columns})

    async def describe_as_tf_serving(self, path: str) -> Response:
        """Handles TensorFlow Serving's model status and model metadata routes."""
        model_path = path.removesuffix("/metadata")
        name = tf_serving.model_name(model_path, self.version)
        if model_path == path:
            return _json(tf_serving.status(self.version))
        return _json(tf_serving.metadata(name, self.version, self.example_outputs))

    @contextlib.contextmanager
    def _request_slot(self) -> Iterator[None]:
        """Counts a request as active, or raises `ServerBusy` if too many already are."""
        if self._active_requests >= MAX_ACTIVE_REQUESTS:
            raise ServerBusy
        self._active_requests += 1
        try:
            yield
        finally:
            self._active_requests -= 1

    async def _in_reader_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs slow parsing or decoding in a thread, so that the event loop stays responsive."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._reader_pool, function, *arguments)

    async def _run_model(self, process: BatchFunction, uploads: list[Upload]) -> list[Result]:
        """Checks the uploads and queues them for `process`. One bad image fails the request."""
        options = self.model.preprocessing.pixel_options
        files = await self._in_reader_thread(requests.checked, uploads, options)
        results = await self.batcher.results(process, files)
        for upload, result in zip(uploads, results, strict=True):
            name = upload.name or "the body"
            if "error" in result:
                raise HTTPException(400, f"{name}: {result['error']}")
            if failure := result.get("failure"):
                trace = "".join(traceback.format_exception(failure)).rstrip()
                log.error(f"the model failed on {name[:200]!r}:\n{trace}")
                raise HTTPException(500, f"the model failed on {name}. See the server's log.")
        return results

    def _outputs(self, files: list[bytes]) -> list[Result]:
        """Returns the model's outputs, as one dict for each image."""
        outputs = self.model.answer(files)
        if not np.isfinite(outputs[self.model.task.answer_name]).all():
            raise RunError("the model's outputs are not finite.")
        return [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]

    def _outputs_with_heatmaps(self, files: list[bytes]) -> list[Result]:
        """Returns `_outputs`, each with a `heatmap` as a data URL.

        The heatmap is None if the model cannot give heatmaps, or if TensorFlow is not installed.
        """
        heatmaps: list[str | None]
        try:
            explainer = self.predictor.explainer
            heatmaps = [data_url(explainer.picture(file), "jpeg") for file in files]
        except (UserError, ImportError):
            heatmaps = [None] * len(files)
        pairs = zip(self._outputs(files), heatmaps, strict=True)
        return [row | {"heatmap": heatmap} for row, heatmap in pairs]


def make_app(predictor: Predictor, page: str, hosts: Hosts, version: int) -> ASGIApp:
    """Builds the ASGI app that serves a model.

    `page` is the HTML of the front page. `version` is the model version that TensorFlow Serving's
    routes report and accept.
    """
    service = Service(predictor, version)
    app = FastAPI(openapi_url=None)  # the OpenAPI pages would load scripts from other sites
    app.post("/predict")(service.predict)
    app.post("/v1/models/{path:path}:predict")(service.predict_as_tf_serving)
    app.get("/v1/models/{path:path}")(service.describe_as_tf_serving)
    status = {"status": "ok", "task": service.model.task.name, "class_names": predictor.class_names}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return _json(status)

    @app.get("/")
    async def front_page() -> Response:
        return HTMLResponse(page.encode(errors="replace"))

    handled = (AnyHTTPException, UserError, ServerBusy, RequestValidationError, ClientDisconnect)
    for error_class in handled:
        app.exception_handler(error_class)(_error_response)

    # CORS can allow any origin here, because `guarded` has already refused the disallowed origins.
    cors_app = CORSMiddleware(
        app, allow_origin_regex=".*", allow_methods=["GET", "POST"], allow_headers=["*"]
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = hosts.refusal(Headers(scope=scope))
        handler = _json({"error": refusal}, 403) if refusal else cors_app
        await handler(scope, receive, send)

    return guarded


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ServerBusy):
        return _json({"error": "the server is busy. Try again."}, 503, {"Retry-After": "1"})
    if isinstance(error, AnyHTTPException):
        return _json({"error": error.detail}, error.status_code)
    if isinstance(error, RequestValidationError):
        return _json({"error": "top_k must be an integer, and explain must be true or false."}, 400)
    return _json({"error": str(error)}, 400)


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def _json_value(value: Any) -> Any:
    """Converts bytes to a string, and a NumPy value to a Python number or list."""
    return value.decode() if isinstance(value, bytes) else value.tolist()
