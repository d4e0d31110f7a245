"""Facts about the back ends, and their settings."""

import os
from typing import Any

from sparsetile._errors import Error, wrong_type
from sparsetile._scalars import integer


def packaged_file(name: str) -> str:
    """The path of a compiled file. An editable install keeps those apart from the sources."""
    from sparsetile import __path__ as folders

    for folder in folders:
        path = os.path.join(folder, "lib", name)
        if os.path.exists(path):
            return path
    raise Error(f"sparsetile: lib/{name} is missing from {folders[0]}; use `pip install .`")


def info() -> dict[str, Any]:
    """Which back ends work here. A missing driver, card or compiler is reported, not raised.

    `info()["cpu"]` has `threads` and `simd_target`. `info()["cuda"]` has `available`, `reason`
    (why not), `driver_version`, `nvrtc_version`, `nvrtc_path`, `cache_dir` and `cards`. A card's
    `path` names the kernels in use: "hopper" or "portable".
    """
    import json

    from sparsetile._native import library

    facts: dict[str, Any] = json.loads(library.info())
    return facts


def set_threads(n: int) -> None:
    """Sets the CPU back end's threads for the whole process. 0 restores the default."""
    from sparsetile._native import library

    library.set_threads(integer("set_threads", "n", n))


def precompile(architecture: str | None = None) -> int:
    """Compiles the tuned shapes' kernels into the disk cache, and returns how many there are.

    Needs NVRTC but no GPU. `architecture` is a card's, such as "sm_89"; by default that of this
    machine's card, or else "sm_90a".
    """
    from sparsetile._native import library

    if not isinstance(architecture, str | None):
        raise wrong_type("precompile", "architecture", architecture, "a string such as 'sm_90a'")
    return int(library.precompile(architecture or ""))
