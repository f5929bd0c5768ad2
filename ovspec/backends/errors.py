"""Failures that loading can go on from."""

from ovspec.errors import InferenceError, ModelError


class UnsupportedError(Exception):
    """A back end declines a model, and the next one is asked. The message ends "OpenVINO runs it, since ..."."""


class DraftCompileError(InferenceError):
    """The target may still run."""


class PagingError(ModelError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"This model cannot be paged ({cause}). Use --pipeline stateful.")
        self.cause = cause
