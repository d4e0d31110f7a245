"""Optional libraries, seen only if the program has imported them."""

import sys
from typing import Any

_OPTIONAL = ("torch", "numpy", "ml_dtypes")
_loaded: dict[str, Any] = {}


def _note_loaded(name: str) -> bool:
    if name not in _loaded and sys.modules.get(name):
        _loaded.update({each: sys.modules[each] for each in _OPTIONAL if sys.modules.get(each)})
    return name in _loaded


# torch.compiler.assume_constant_result, without importing torch. Tracing `sys.modules` would walk
# all of it, and fail whenever the compiler imports a module meanwhile.
_note_loaded._dynamo_marked_constant = True  # type: ignore[attr-defined]


def loaded(name: str) -> Any:
    """One of the optional modules, or None. Safe while torch.compile traces."""
    return _loaded[name] if _note_loaded(name) else None
