"""Errors in the form of OpenAI's API."""

import json
import logging
import traceback
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError

from regraft.errors import RequestError, UnsupportedModelError, describe

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The library's messages speak of its own keywords.
_AS_PARAMETERS = {
    "Prompt 0: ": "Cannot use the prompt: ",
    "engine.max_length": "the model's context length",
    "Use engine.generate, load": "Use /v1/completions, or serve",
    ", or set engine.tokenizer.chat_template": "",
    "engine.embed or engine.classify": "/v1/embeddings or /v1/rerank",
    "engine.generate or engine.score": "/v1/completions",
    "Use engine.embed": "Use /v1/embeddings",
    "Give pooling='mean', 'first', 'last' or None": "Start the server with the pooling mean, first or last",
    "Give continuations": "Leave echo out",
    "chat_template_kwargs['reasoning_effort']": "reasoning_effort",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}

_log = logging.getLogger("regraft")


class ApiError(Exception):
    """A request that is answered with this status."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestValidationError):
            return _invalid(error)
        if isinstance(error, RequestError | UnsupportedModelError):
            text = str(error)
            code = "context_length_exceeded" if "engine.max_length is" in text else None
            for keyword, parameter in _AS_PARAMETERS.items():
                text = text.replace(keyword, parameter)
            return cls(400, text, code=code)
        # An error's own message may quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        _log.error("A request to regraft's server failed with %s.\n%s", type(error).__name__, frames)
        return cls(500, describe(error))

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body(), self.status, headers)


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(as_json(value), status, headers, "application/json")


def _invalid(error: RequestValidationError) -> ApiError:
    """A union has a fault for each member. The one that was meant has the right type, or else gets furthest."""
    fault = max(error.errors(), key=lambda each: (not each["type"].endswith("_type"), len(each["loc"])))
    if fault["type"] == "json_invalid":
        return ApiError(400, f"The body is not JSON: {fault['ctx']['error']}, at character {fault['loc'][-1]}.")
    path, node, tagged = "", error.body, None
    for step in fault["loc"][1:]:  # it also has the names of unions' members
        if isinstance(node, dict) and node is not tagged and step == node.get("type") != "function":
            tagged = node  # a part or a format, whose name is also one of its keys
        elif isinstance(node, list) and isinstance(step, int):
            path, node = f"{path}[{step}]", node[step]
        elif hasattr(node, "get") and (step in node or (fault["type"] == "missing" and step == fault["loc"][-1])):
            path, node = f"{path}.{step}", node.get(step)
    if not (param := path.removeprefix(".")[:200]):
        return ApiError(400, "The body must be a JSON object, sent with the header Content-Type: application/json.")
    if fault["type"] == "missing":
        return ApiError(400, f"Missing required parameter: '{param}'.", param, "missing_required_parameter")
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"Unsupported parameter: '{param}'. Leave it out.", param, "unsupported_parameter")
    return ApiError(400, f"Invalid value for '{param}': {fault['msg'][:300]}.", param, "invalid_value")
