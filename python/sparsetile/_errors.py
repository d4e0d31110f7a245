"""The errors, one for each of the C++ library's."""


class Error(Exception):
    """The base of every error that sparsetile raises. The message starts with the operation."""

    def __reduce__(self) -> tuple[type["Error"], tuple[object, ...]]:
        """Leaves out the handle that tvm_ffi attaches, which its older versions cannot pickle."""
        return type(self), self.args


class InvalidArgument(Error, ValueError):
    """An argument breaks the operation's contract. Nothing was written."""


class Unsupported(Error):
    """The call is well formed, but lies past a stated limit. Nothing was written."""


class CacheFull(Error):
    """A KV cache has no room for the request."""


class DeviceError(Error):
    """The GPU, its driver or the kernel compiler is missing or failed."""


class Timeout(Error):
    """Another rank did not answer in time."""


ERRORS = (Error, InvalidArgument, Unsupported, CacheFull, DeviceError, Timeout)

# Tracebacks and pickles show the public name.
for _error in ERRORS:
    _error.__module__ = "sparsetile"


def wrong_type(operation: str, name: str, value: object, expected: str) -> InvalidArgument:
    return InvalidArgument(
        f"{operation}: {name} is of type {type(value).__name__}, expected {expected}"
    )
