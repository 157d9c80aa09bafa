"""The routes."""

import asyncio
from typing import Annotated, Any

from fastapi import FastAPI, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import regraft
from regraft.server import chat, completions, encoding, protocol, transcriptions
from regraft.server.errors import ApiError, json_response
from regraft.server.generation import TokenNames
from regraft.server.guard import Guard
from regraft.server.metrics import Metrics
from regraft.server.service import Service


def make_app(service: Service) -> FastAPI:
    # FastAPI's pages of documentation would load scripts from other sites.
    errors: dict[int | str, Any] = {"4XX": {"model": protocol.ErrorBody, "description": "The request is refused"}}
    app = FastAPI(title="regraft", version=regraft.__version__, docs_url=None, redoc_url=None, responses=errors)
    names, metrics = TokenNames(), Metrics(service)
    app.add_middleware(Guard, service=service, count=metrics.count)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: Exception) -> Response:
        return ApiError.of(error).response()

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return json_response(ApiError(error.status_code, message).body(), error.status_code, error.headers)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request, body: protocol.ChatBody) -> Response:
        return await chat.complete_chat(service, names, request, body)

    @app.post("/v1/completions")
    async def create_completion(request: Request, body: protocol.CompletionBody) -> Response:
        return await completions.complete(service, names, request, body)

    @app.post("/v1/embeddings")
    async def create_embeddings(body: protocol.EmbeddingBody) -> Response:
        return await encoding.embed(service, body)

    @app.post("/v1/rerank")
    @app.post("/v2/rerank", include_in_schema=False)
    @app.post("/rerank", include_in_schema=False)
    async def rerank(body: protocol.RerankBody) -> Response:
        return await encoding.rerank(service, body)

    @app.post("/v1/audio/transcriptions")
    async def create_transcription(
        request: Request, body: Annotated[protocol.TranscriptionBody, Form(media_type="multipart/form-data")]
    ) -> Response:
        return await transcriptions.transcribe(service, request, body)

    def described(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": service.created, "owned_by": "regraft"}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(described, service.names))})

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Response:
        return json_response(described(service.adapter_for(model) or service.name))

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def read_metrics() -> Response:
        return await asyncio.to_thread(metrics.response)  # the service's own threads may all be busy

    return app
