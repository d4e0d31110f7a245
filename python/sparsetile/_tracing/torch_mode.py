"""Watches what a function asks of PyTorch while it is traced."""

from typing import Any

import torch

from sparsetile._tracing.spellings import call
from sparsetile._tracing.values import Value, carried, presented

# `Captures` holds these, so reading one keeps a trace reusable.
_DESCRIPTIONS = ("shape", "ndim", "dtype", "size", "dim", "numel", "__len__")
_WRAP_NUMBERS = ("tensor", "as_tensor", "scalar_tensor")


def _has_values(arguments: Any) -> bool:
    for argument in arguments:
        if isinstance(argument, (tuple, list)):
            if _has_values(argument):
                return True
        elif isinstance(carried(argument), Value):
            return True
    return False


class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Records the calls on traced values, and notes whether any other computed something."""

    def __init__(self) -> None:
        super().__init__()
        self.computed = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        name = function.__name__
        if name == "__get__":
            if function.__self__.__name__ == "device" and _has_values(arguments):
                return torch.device("cpu")  # A carrier's own holds no data.
            self.computed = self.computed or function.__self__.__name__ not in _DESCRIPTIONS
        elif _has_values([*arguments, *options.values()]) or (
            name in _WRAP_NUMBERS and arguments and isinstance(arguments[0], (int, float))
        ):
            values = [carried(argument) for argument in arguments]
            if name == "where" and function is not torch.where:  # x.where(condition, y)
                values = [values[1], values[0], *values[2:]]
            named = {key: carried(option) for key, option in options.items()}
            return presented(call(name, tuple(values), named))
        else:
            self.computed = self.computed or name not in _DESCRIPTIONS
        return function(*arguments, **options)
