"""The checks that DeepEP's calls need before they can choose a group."""

from typing import Any

import torch

from sparsetile._errors import InvalidArgument, Unsupported, wrong_type
from sparsetile._operation import Array
from sparsetile._scalars import integer
from sparsetile.compat._checks import shape_of

INDEX_TYPES = (torch.int64, torch.int32)
ROW_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def require_tensor(
    operation: str,
    name: str,
    tensor: Array,
    shape: tuple[int | None, ...],
    dtypes: tuple[Any, ...],
    device: Any,
) -> tuple[int, ...]:
    """Gives its shape. None stands for any extent."""
    expected = f"[{', '.join('any' if size is None else str(size) for size in shape)}]"
    if not isinstance(tensor, torch.Tensor):
        raise wrong_type(operation, name, tensor, f"a tensor {expected}")
    actual = shape_of(operation, name, tensor, len(shape), expected)
    if any(size not in (None, own) for size, own in zip(shape, actual, strict=True)):
        raise InvalidArgument(f"{operation}: {name} has shape {list(actual)}, expected {expected}")
    if tensor.dtype not in dtypes:
        names = " or ".join(map(str, dtypes))
        raise InvalidArgument(f"{operation}: {name} is {tensor.dtype}, expected {names}")
    if tensor.device != device:
        raise InvalidArgument(f"{operation}: {name} is on {tensor.device}, expected {device}")
    return actual


def experts_per_rank(operation: str, experts: Any, ranks: int) -> int:
    count = integer(operation, "num_experts", experts)
    if count < 1 or count % ranks:
        raise InvalidArgument(
            f"{operation}: there are {count} experts, expected a positive multiple of {ranks} ranks"
        )
    return count // ranks


def require_unset(operation: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise Unsupported(f"{operation}: {name} is not supported, expected None or False")
