"""What an array library must provide, and the call that works for any mix of them."""

from abc import ABC, abstractmethod
from typing import Any

from sparsetile._arrays import kind_of
from sparsetile._errors import InvalidArgument, Unsupported
from sparsetile._native import library
from sparsetile._operation import Array, Arrays, Operation, Scalars, Shape, TypeName

# DLPack's numbers for devices.
CPU, CUDA, CUDA_MANAGED = 1, 2, 13

_NEEDS_COPY = "cannot be written in place, expected aligned numbers in the machine's own format"


class Kind(ABC):
    """The arrays of one library."""

    # Whether a slice and `swapaxes` give the same memory with other strides.
    has_views = True

    def shape(self, array: Array) -> Shape:
        return tuple(array.shape)

    @abstractmethod
    def empty(self, like: Array, shape: Shape, dtype: TypeName | None = None) -> Array:
        """A new array on the device of `like`, by default of its type."""

    @abstractmethod
    def export(self, array: Array, written: bool, stream: int) -> Any:
        """The array as the binding takes it, for use on `stream`. `array` must outlive it.

        Raises BufferError with the rest of a sentence that starts with the array's name.
        """

    def stage(self, array: Array, written: bool) -> Array:
        """The array, or a copy if the library cannot use it in place."""
        return array

    def commit(self, array: Array, staged: Array) -> None:  # noqa: B027
        """Follows the writing of a result."""

    def card(self, array: Array) -> int | None:
        """The index of the CUDA device that holds the array, if one does."""
        device_type, index = array.__dlpack_device__()
        return int(index) if device_type in (CUDA, CUDA_MANAGED) else None

    def current_stream(self, card: int) -> int | None:
        """None for a library that names no stream."""
        return None

    def hold_back(self, stream: int, card: int) -> None:
        """Makes `stream` wait for what the current stream holds. Needed only if there is one."""
        raise NotImplementedError

    def call(
        self, operation: Operation, inputs: Arrays, out: Array | None, width: int, scalars: Scalars
    ) -> tuple[Any, ...]:
        """Makes the results that `operation.layouts` gives for `width`, and runs.

        Returns them as a tuple. `out`, if given, is the first. Those without a layout are None.
        """
        first = inputs[0]
        layouts = operation.layouts(self.shape(first), width)
        made = [] if out is None else [out]
        made += [self.empty(first, shape, dtype) for shape, dtype in layouts[len(made) :]]
        results = (*made, *[None] * (len(operation.result_names) - len(made)))
        self.run(operation, inputs, results, scalars)
        return results

    def run(self, operation: Operation, inputs: Arrays, results: Arrays, scalars: Scalars) -> None:
        """Runs on the device and stream of `inputs[0]`, which is of this kind."""
        call = _Call(operation, self, inputs[0])
        named = zip(operation.array_names(inputs), inputs + results, strict=True)
        tensors = [
            None if array is None else call.lend(name, array, written=position >= len(inputs))
            for position, (name, array) in enumerate(named)
        ]
        function = getattr(library, operation.name)
        if workspace_bytes := function(call.stream, None, *tensors, *scalars):
            workspace = self.empty(inputs[0], (workspace_bytes,), "uint8")
            function(call.stream, call.lend("workspace", workspace, True), *tensors, *scalars)
        call.finish()


class _Call:
    """Keeps a call's arrays alive, and orders it with the streams of their libraries."""

    def __init__(self, operation: Operation, kind: Kind, first: Array) -> None:
        self._operation = operation.name
        self._in_place = operation.in_place
        self._kind = kind
        self._card = kind.card(first)
        self._loans: list[tuple[Kind, Array, Array, bool]] = []
        self._streams: dict[Kind, int | None] = {}
        if self._card is not None:
            self._streams[kind] = kind.current_stream(self._card)
        self.stream = self._streams.get(kind) or 0

    def lend(self, name: str, array: Array, written: bool) -> Any:
        kind = kind_of(self._operation, name, array)
        if self._card is not None and kind not in self._streams and kind.card(array) == self._card:
            stream = self._streams[kind] = kind.current_stream(self._card)
            if stream is not None and stream != self.stream:
                kind.hold_back(self.stream, self._card)
        try:
            staged = kind.stage(array, written)
            if written and self._in_place and staged is not array:
                raise BufferError(_NEEDS_COPY)
            tensor = kind.export(staged, written, self.stream)
        except BufferError as error:
            raise InvalidArgument(f"{self._operation}: {name} {error}") from None
        self._loans.append((kind, array, staged, written))
        return tensor

    def finish(self) -> None:
        """Another library may read or free its arrays as soon as the call has returned."""
        if self._card is not None:
            if None in self._streams.values():
                library.synchronize(self._card, self.stream)
            else:
                for stream in self._streams.values():
                    if stream is not None and stream != self.stream:
                        self._kind.hold_back(stream, self._card)
        for kind, array, staged, written in self._loans:
            if written:
                kind.commit(array, staged)


def numpy_type(name: TypeName) -> Any:
    """The type as NumPy and CuPy take it."""
    if name not in ("bfloat16", "float8_e4m3fn"):
        return name
    try:
        import ml_dtypes
    except ImportError:
        raise Unsupported(f"sparsetile: a {name} result needs `pip install ml_dtypes`") from None
    return getattr(ml_dtypes, name)


def unreadable(error: Exception) -> BufferError:
    """For an export that the array's own library refused."""
    return BufferError(f"cannot be shared through DLPack: {error}")


def read_only() -> BufferError:
    return BufferError("is read-only, expected a writable array")
