"""The FastAPI application and its routes."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.routing import Route

from lesionkit import __version__
from lesionkit.data.io.images import UnreadableImageError
from lesionkit.runs.card import NOTICE
from lesionkit.server import schemas
from lesionkit.server.access import AccessMiddleware, AccessPolicy
from lesionkit.server.model_host import HostedModel
from lesionkit.server.overlays import draw_overlay, encode_preview
from lesionkit.server.uploads import Upload, UploadLimits, UploadQueue
from lesionkit.server.workers import Workers
from lesionkit.utils.text import format_truncated_list

ModelName = Annotated[str, Query(description="Run only this model. By default all models run.")]
ModelIds = Annotated[list[str], Query(default_factory=list, description="Run only these models; 409 if one is absent.")]
ClassName = Annotated[str, Query(description="The class for heat maps. By default, the predicted class.")]

# On Windows, `mimetypes` reads these from the registry, where they are often wrong.
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_ERROR_DESCRIPTIONS = {
    400: "The form is malformed, or has too many files",
    401: "The token is missing or invalid",
    403: "The Host or Origin header is not allowed",
    404: "There is no such model or class",
    408: "The upload was interrupted or timed out",
    409: "No served model has the requested id",
    413: "The body is too large",
    415: "The body is not multipart/form-data",
    422: "There is no file, or none that can be read",
    503: "The queue is full; see Retry-After",
}


def create_app(models: Sequence[HostedModel], policy: AccessPolicy, limits: UploadLimits) -> FastAPI:
    workers = Workers()

    @asynccontextmanager
    async def manage_workers(_: FastAPI) -> AsyncIterator[None]:
        yield
        workers.close()

    app = FastAPI(
        title="lesionkit",
        version=__version__,
        description=NOTICE,
        docs_url=None,  # these two pages load their scripts from the internet
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        responses=_describe_errors(403),
        lifespan=manage_workers,
    )

    @app.get("/health", operation_id="health")
    async def get_health() -> schemas.Health:
        """Respond once the models are ready. This requires no token."""
        return schemas.Health()

    # `AccessMiddleware` checks the token. The dependency only adds it to the OpenAPI description.
    bearer = [Depends(HTTPBearer(auto_error=False))] if policy.token else []
    app.include_router(_create_router(models, workers, limits), dependencies=bearer, responses=_describe_errors(401))
    page_responses = {
        "/" + file.name.removesuffix("index.html"): Response(file.read_bytes(), media_type=media_type)
        for file in (files(__package__) / "page").iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
    app.routes.extend(Route(path, response, methods=["GET"]) for path, response in page_responses.items())
    app.add_middleware(AccessMiddleware, policy=policy, public_paths={"/health", "/openapi.json", *page_responses})
    return app


def _create_router(models: Sequence[HostedModel], workers: Workers, limits: UploadLimits) -> APIRouter:
    router, queue = APIRouter(), UploadQueue(limits)
    descriptions = [model.build_info() for model in models]
    catalog = schemas.Catalog(models=descriptions, max_body_bytes=limits.max_body_bytes, max_files=limits.max_files)

    def select_models(name: str, model_ids: list[str]) -> list[HostedModel]:
        if not set(model_ids) <= {model.id for model in models}:
            raise HTTPException(409, "No served model has that model_id. /models lists the current ids.")
        candidates = [model for model in models if not model_ids or model.id in model_ids]
        if not (selected := [model for model in candidates if name in ("", model.name)]):
            names = format_truncated_list((model.name for model in candidates), 20)
            raise HTTPException(404, f"There is no such model. Use one of {names}.")
        return selected

    async def predict_upload(selected: list[HostedModel], upload: Upload) -> list[schemas.PredictionResult]:
        results = []
        for model in selected:
            prepared = await workers.run_decoder(model.predictor.prepare_image, upload.name, upload)
            results.append(await workers.run_model(model.predictor, prepared, model.build_result))
        return results

    @router.get("/models", operation_id="models")
    async def list_models() -> schemas.Catalog:
        """List the models with their classes and test results, and the limits on uploads."""
        return catalog

    @router.post("/predict", response_model=schemas.PredictResponse, **_describe_form("predict", limits.max_files))
    async def predict_images(request: Request, model_id: ModelIds, model: ModelName = "") -> object:
        """Predict for one or more images. An unreadable file gets an `error`; if all are, the status is 422."""
        selected = select_models(model, model_id)
        # If one file raises, the task group cancels the others before their uploads are closed.
        async with queue.read_uploads(request, limits.max_files) as uploads, asyncio.TaskGroup() as task_group:
            tasks = [task_group.create_task(predict_upload(selected, upload)) for upload in uploads]
        results = [result for task in tasks for result in task.result()]
        if all(result.error for result in results):
            detail = format_truncated_list(dict.fromkeys(result.error for result in results))
            return JSONResponse(schemas.UnreadableResponse(detail=detail, predictions=results).model_dump(), 422)
        return schemas.PredictResponse(predictions=results)

    @router.post("/explain", **_describe_form("explain", max_files=1))
    async def explain_image(
        request: Request, model_id: ModelIds, model: ModelName = "", class_name: ClassName = ""
    ) -> schemas.ExplainResponse:
        """Return a preview of one image, with each segmenter's outline and each run directory's Grad-CAM heat map."""
        selected, overlays = select_models(model, model_id), []
        if class_name and not any(class_name in hosted.predictor.card.classes for hosted in selected):
            raise HTTPException(404, "There is no such class. /models lists them.")
        async with queue.read_uploads(request, max_files=1) as (upload,):
            try:
                preview, size = await workers.run_decoder(encode_preview, upload)
            except UnreadableImageError as error:
                raise HTTPException(422, str(error)) from None
            for hosted in selected:
                if hosted.explainer or hosted.predictor.task.is_dense:
                    prepared = await workers.run_decoder(hosted.predictor.prepare_image, upload.name, upload)
                    draw = partial(draw_overlay, hosted, prepared, size, class_name)
                    overlays.append(await workers.run_model(hosted.predictor, prepared, draw))
        return schemas.ExplainResponse(preview=preview, overlays=[overlay for overlay in overlays if overlay])

    return router


def _describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    models = dict.fromkeys(statuses, schemas.ErrorResponse) | {422: schemas.UnreadableResponse}
    return {status: {"description": _ERROR_DESCRIPTIONS[status], "model": models[status]} for status in statuses}


def _describe_form(operation_id: str, max_files: int) -> dict[str, Any]:
    """Return the OpenAPI arguments of a route that parses its multipart body itself."""
    images = {"type": "array", "items": {"type": "string", "format": "binary"}, "minItems": 1, "maxItems": max_files}
    form = {"type": "object", "properties": {"files": images}, "required": ["files"], "additionalProperties": False}
    extra = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}
    return {"operation_id": operation_id, "responses": _describe_errors(*_ERROR_DESCRIPTIONS), "openapi_extra": extra}
