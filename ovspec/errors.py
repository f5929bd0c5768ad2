"""The errors that ovspec raises. Each message gives the cause and, where there is one, the fix."""


class OvspecError(Exception):
    """Base of every error that ovspec raises on purpose."""


class InputError(OvspecError, ValueError):
    """A prompt, option or file that cannot be used."""


class ContextLengthError(InputError):
    """A prompt that leaves no room for its answer, in the context or in the KV cache."""


class ModelError(InputError):
    """A model, head or bundle that is missing, damaged or not supported."""


class DeviceError(InputError):
    """A device that is absent, or that cannot run this model."""


class InferenceError(OvspecError, RuntimeError):
    """A failure while a model was compiling or running."""


class UnknownOptionError(InputError, TypeError):
    """A keyword that no option has."""


def last_line(error: BaseException) -> str:
    """The part of a library's error that says what went wrong, without its source locations."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1] if lines else type(error).__name__
