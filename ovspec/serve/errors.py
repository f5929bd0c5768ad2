"""Refusals and failures. Each dialect writes them in its own shape."""

from ovspec.errors import ContextLengthError, InputError, OvspecError, last_line

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"  # agents compact their history on this code


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextLengthError):
            return cls(400, str(error), code=CONTEXT_LENGTH_EXCEEDED)
        if isinstance(error, OvspecError):
            return cls(400 if isinstance(error, InputError) else 500, str(error))
        return cls(500, f"The server failed: {last_line(error)}")
