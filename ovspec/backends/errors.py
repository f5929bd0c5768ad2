"""Failures that loading can go on from."""

from ovspec.errors import InferenceError


class UnsupportedError(Exception):
    """A back end declines a model, and the next one is asked. The message ends "OpenVINO runs it, since ..."."""


class DraftCompileError(InferenceError):
    """The target may still run."""
