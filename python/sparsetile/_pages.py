"""Paged caches."""

import operator

from sparsetile._arrays import first_kind, input_kind
from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._operation import Array, Operation
from sparsetile._scalars import integer

CHECK_PAGES = Operation("Pages", lambda index: "data", ())
WRITE_PAGES = Operation("write_pages", lambda index: ("rows", "slots")[index], ("pages",), True)
READ_PAGES = Operation("read_pages", lambda index: ("pages", "slots")[index], ("out",))

# The numbers in a row. Results are allocated before the library is called, or while it is traced.
_FP8_WIDTHS = {"fp8_v32": 576, "fp8_v4": 512, "fp8_index": 128}
_FORMATS = "'plain', 'fp8_v32', 'fp8_v4' or 'fp8_index'"


def _known_format(operation: str, format: object) -> str:
    if not isinstance(format, str):
        raise wrong_type(operation, "format", format, _FORMATS)
    if format != "plain" and format not in _FP8_WIDTHS:
        raise InvalidArgument(f"{operation}: format is {format!r}, expected {_FORMATS}")
    return format


def _page_bytes(format: str, page_size: int) -> int:
    from sparsetile._native import library

    return int(library.page_bytes(format, page_size))


# What torch.compiler.assume_constant_result does, without importing PyTorch.
_page_bytes._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Pages:
    """A view of a paged cache, in which slot `page * page_size + offset` holds one token.

    Args:
        data: Plain: `[num_pages, page_size, D]` of a floating type. FP8: uint8, int8 or e4m3
            `[num_pages, at least page_bytes]`. Either may also come as engines hold it,
            `[num_pages, page_size, 1, width]`. It is never copied to be written.
        format: "plain", "fp8_v32" (D 576), "fp8_v4" (D 512) or "fp8_index" (D 128).
        page_size: Tokens in a page. Needed only where the shape of `data` does not tell.
    """

    def __init__(self, data: Array, format: str = "plain", page_size: int | None = None) -> None:
        format = _known_format("Pages", format)
        kind = first_kind(CHECK_PAGES, data)
        if page_size is None:
            shape = kind.shape(data)
            page_size = shape[1] if len(shape) > 2 else 0
        else:
            page_size = integer("Pages", "page_size", page_size)
        kind.run(CHECK_PAGES, (data,), (), (format, page_size))
        self.data = data
        self.format = format
        self.page_size = page_size

    def __repr__(self) -> str:
        return f"Pages({type(self.data).__name__}, {self.format!r}, {self.page_size})"

    @staticmethod
    def page_bytes(format: str, page_size: int) -> int:
        """The bytes that a page of an FP8 format takes, without padding."""
        format = _known_format("page_bytes", format)
        # torch.compile makes a constant of what goes through operator.index.
        return _page_bytes(format, operator.index(integer("page_bytes", "page_size", page_size)))

    def write(self, slots: Array, rows: Array) -> None:
        """Stores `rows [..., D]` at `slots [...]`, skipping slots out of range.

        Plain pages take rows of their own type. FP8 pages quantise any floating type.
        """
        kind = first_kind(WRITE_PAGES, rows)
        kind.run(WRITE_PAGES, (rows, slots), (self.data,), (self.format, self.page_size))

    def read(self, slots: Array, *, out: Array | None = None) -> Array:
        """The rows `[..., D]` at `slots [...]`: bfloat16 from FP8 pages, else the stored type.

        A slot out of range gives zeros. The result is of the kind of `data`, or is `out`.
        """
        data = self.data
        kind = first_kind(READ_PAGES, data)
        if out is None:
            shape = input_kind(READ_PAGES, 1, slots).shape(slots)
            if self.format == "plain":
                out = kind.empty(data, (*shape, *kind.shape(data)[-1:]))
            else:
                out = kind.empty(data, (*shape, _FP8_WIDTHS[self.format]), "bfloat16")
        kind.run(READ_PAGES, (data, slots), (out,), (self.format, self.page_size))
        return out


class EnginePages(Pages):
    """`[num_pages, page_size, 1, width]` for one call, which spares it a check of its own."""

    def __init__(self, data: Array, format: str) -> None:
        self.data = data
        self.format = format
        self.page_size = data.shape[1]


def unpack(keys: Array | Pages) -> tuple[Array, str | None, int]:
    """Keys as the binding takes them: an array, its page format if it has one, and a page size."""
    if isinstance(keys, Pages):
        return keys.data, keys.format, keys.page_size
    return keys, None, 0
