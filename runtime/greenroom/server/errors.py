"""Every error as `{"error": {"code", "message"}}`."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from greenroom.schema import errors
from greenroom.server.encoding import Json

logger = logging.getLogger("greenroom")
_STATUSES: dict[type[Exception], int] = {
    errors.RunNotFound: 404,
    errors.Conflict: 409,
    errors.Misfit: 409,
    errors.InvalidInput: 422,
    errors.UnstorableValue: 422,
}


class Refusal(HTTPException):
    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, message, headers)
        self.code = code

    def response(self) -> Response:
        return Json({"error": {"code": self.code, "message": self.detail}}, self.status_code, self.headers)


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail, error.headers)
        case RequestValidationError(body=bytes()):
            # FastAPI parses only a body that is declared to be JSON.
            return Refusal(422, errors.InvalidInput.code, "Send the body with `Content-Type: application/json`.")
        case RequestValidationError():
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5]]
            return Refusal(422, errors.InvalidInput.code, "; ".join(problems))
        case errors.GreenroomError():
            for kind, status in _STATUSES.items():
                if isinstance(error, kind):
                    return Refusal(status, error.code, str(error))
            # The message may name the store or a node, which are the operator's business.
            logger.error("A request could not be served: %s", error)
            return Refusal(503, error.code, "The server cannot do this now, and its log says why. Try again later.")
    return Refusal(500, "internal", "The server failed, and its log says why.")


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return refusal_for(error).response()

    for kind in (HTTPException, RequestValidationError, errors.GreenroomError, Exception):
        app.add_exception_handler(kind, respond)
