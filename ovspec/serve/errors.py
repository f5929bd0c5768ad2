"""Refusals and failures, in OpenAI's shape."""

from ovspec.errors import ContextLengthError, InputError, OvspecError


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.code = code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: OvspecError) -> "ApiError":
        if isinstance(error, ContextLengthError):  # agents compact their history on this code
            return cls(400, str(error), code="context_length_exceeded")
        return cls(400 if isinstance(error, InputError) else 500, str(error))
