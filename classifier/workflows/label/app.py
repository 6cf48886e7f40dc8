"""Defines the HTTP routes of `classifier label`, and who may use them."""

import importlib.resources
import io
import json
import secrets
from typing import Annotated, Any, Literal

import pydantic
from fastapi import Body, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from classifier.data.images import formats, resizer
from classifier.data.images.rasters import PixelOptions
from classifier.data.sources import probe
from classifier.errors import StorageError, UserError
from classifier.evaluation import pictures
from classifier.serving.server.hosts import Hosts
from classifier.workflows.label import edits, views
from classifier.workflows.label.project import Project
from classifier.workflows.label.status import status_of

MAX_IMAGES_PER_SCREEN = 500
MAX_BODY_BYTES = 16 * 2**20
_SIDES = {"small": 384, "large": 2048}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "no-referrer",  # The page's address has the token in it.
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
Count = Annotated[int, Query(ge=1, le=MAX_IMAGES_PER_SCREEN)]
Name = pydantic.StrictStr | pydantic.StrictInt


class LabelRequest(pydantic.BaseModel):
    """Holds one image's `label`, or else a `state` that is not a label."""

    id: int
    label: Name | list[Name] | None = None
    state: edits.Mark | None = None


class Routes:
    """Handles the requests. FastAPI calls each of these methods on a thread of its pool."""

    def __init__(self, project: Project) -> None:
        self._project, self._store = project, project.store

    def next_images(self, count: Count = 24, wait: bool = True) -> Response:
        return _json(views.next_cards(self._project, count, wait))

    def browse(
        self,
        view: views.View,
        name: str = "",
        like: int = 0,
        offset: Annotated[int, Query(ge=0)] = 0,
        count: Count = 24,
    ) -> Response:
        return _json(views.page_of(self._project, views.Query(view, name, like), offset, count))

    def describe(self, id: Annotated[list[int], Query()]) -> Response:
        rows = self._project.pile.rows
        return _json(views.cards(self._project, [rows[image] for image in id if image in rows]))

    def write_table(self) -> Response:
        self._project.destination.sync()
        return _json({})

    def status(self) -> Response:
        return _json(status_of(self._project))

    def picture(self, id: int, size: Literal["small", "large"] = "small") -> Response:
        """Returns the image as a JPEG, upright and as the model reads it, whatever its format."""
        pile, dataset = self._project.pile, self._project.request.base.train_dataset
        if id not in pile.rows:
            raise HTTPException(404, f"There is no image {id}.")
        side = _SIDES[size]
        try:
            data = probe.read_limited(pile.paths[pile.rows[id]])
            data = formats.check(data, PixelOptions.of(dataset), False).converted or data
            image = pictures.as_image(resizer.decode(data, side // 2, dataset.bit_depth))
        except Exception:  # Pillow's readers raise errors of many kinds.
            pile.is_unreadable[pile.rows[id]] |= not pile.is_encoded[pile.rows[id]]
            raise HTTPException(404, f"The image {id} cannot be read.") from None
        image.thumbnail((side, side))
        file = io.BytesIO()
        image.save(file, "jpeg", quality=88)
        headers = _HEADERS | {"Cache-Control": "private, max-age=600"}
        return Response(file.getvalue(), headers=headers, media_type="image/jpeg")

    def save(
        self, labels: list[LabelRequest], idempotency_key: Annotated[str | None, Header()] = None
    ) -> Response:
        decisions = []
        for each in labels:
            if each.id not in self._store.paths:
                raise UserError(f"There is no image {each.id}.")
            if (each.label is None) == (each.state is None):
                raise UserError(f"The image {each.id} needs either a label or a state.")
            names = each.label if isinstance(each.label, list) else [each.label]
            typed = None if each.state else list(map(str, names))
            decisions.append(edits.Decision(each.id, typed, each.state))
        self._project.read_table_edits()
        edits.decide(self._store, decisions, idempotency_key)
        return self._saved(saved=len(decisions))

    def undo(self, number: Annotated[int, Body(embed=True)]) -> Response:
        return self._saved(ids=self._store.undo(number)[:MAX_IMAGES_PER_SCREEN])

    def add_classes(self, names: Annotated[list[str], Body(embed=True)]) -> Response:
        edits.add_classes(self._store, names)
        return self._saved()

    def rename_class(self, old: Annotated[str, Body()], new: Annotated[str, Body()]) -> Response:
        edits.rename_class(self._store, old, new)
        return self._saved()

    def allow_tags(self, has_tags: Annotated[bool, Body(embed=True)]) -> Response:
        edits.allow_tags(self._store, has_tags)
        return self._saved()

    def label_the_rest(self, is_wanted: Annotated[bool, Body(embed=True)]) -> Response:
        self._project.label_the_rest(is_wanted)
        self._project.destination.sync()
        return self._saved()

    def start_zero_shot(self) -> Response:
        self._project.start_zero_shot()
        return _json({})

    def start_audit(self) -> Response:
        self._project.request_audit()
        return _json({})

    def _saved(self, **answer: Any) -> Response:
        self._project.note_change()
        last_change = self._store.last_change()
        return _json(answer | {"undo": last_change and last_change._asdict()})


def make_app(project: Project, hosts: Hosts) -> ASGIApp:
    routes, assets = Routes(project), _read_assets()
    app = FastAPI(openapi_url=None)  # The OpenAPI pages would load scripts from other sites.
    app.get("/api/next")(routes.next_images)
    app.get("/api/browse")(routes.browse)
    app.get("/api/images")(routes.describe)
    app.get("/api/status")(routes.status)
    app.get("/images/{id}")(routes.picture)
    app.post("/api/labels")(routes.save)
    app.post("/api/table")(routes.write_table)
    app.post("/api/undo")(routes.undo)
    app.post("/api/classes")(routes.add_classes)
    app.post("/api/rename")(routes.rename_class)
    app.post("/api/tags")(routes.allow_tags)
    app.post("/api/model_labels")(routes.label_the_rest)
    app.post("/api/zero_shot")(routes.start_zero_shot)
    app.post("/api/audit")(routes.start_audit)

    @app.get("/static/{name}")
    def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404, "There is no such file.")
        media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
        return Response(assets[name], headers=_HEADERS, media_type=media_type)

    app.get("/")(lambda: asset("index.html"))
    for error_class in (AnyHTTPException, UserError, StorageError, RequestValidationError):
        app.exception_handler(error_class)(_error_response)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        await (_refusal(Request(scope), hosts, project.token) or app)(scope, receive, send)

    return guarded


def _refusal(request: Request, hosts: Hosts, token: str) -> Response | None:
    """Returns the answer to a request that is not allowed. The page's code needs no token."""
    if hosts.refusal(request.headers):
        return _json({"error": "This server answers only its own page."}, 403)
    if request.method == "GET" and request.scope["path"].startswith("/static/"):
        return None
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
    if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
        message = "Open the whole address that `classifier label` has printed, with its token."
        return _json({"error": message}, 401)
    length = request.headers.get("content-length", "0")
    if "transfer-encoding" in request.headers or int(length) > MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES // 2**20} MiB"
        return _json({"error": f"A request needs a Content-Length of at most {limit}."}, 413)
    return None


def _read_assets() -> dict[str, bytes]:
    files = [
        *(importlib.resources.files("classifier.workflows.label") / "page").iterdir(),
        importlib.resources.files("classifier.reports") / "style.css",
    ]
    return {file.name: file.read_bytes() for file in files if file.is_file()}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, AnyHTTPException):
        return _json({"error": error.detail}, error.status_code)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return _json({"error": f"{'.'.join(map(str, first['loc']))}: {first['msg']}."}, 400)
    return _json({"error": str(error)}, 507 if isinstance(error, StorageError) else 400)


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, _HEADERS, "application/json")
