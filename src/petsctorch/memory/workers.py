"""Let a bare `@profile` do nothing in the workers of a spawn or forkserver pool.

They are new interpreters, which import the script again. Each first runs this file by its path, as
it may not yet be able to import petsctorch.
"""

import builtins
from typing import Any


def provide_profile(util: Any) -> None:
    """Have each interpreter that `multiprocessing.util` starts call `enter_worker`."""
    spawn = util.spawnv_passfds
    preamble = f"__import__('runpy').run_path({__file__!a})['enter_worker'](); "

    def spawn_with_preamble(path: Any, arguments: list[Any], descriptors: Any) -> int:
        if "-c" in arguments:
            code = arguments.index("-c") + 1
            arguments = [*arguments[:code], preamble + arguments[code], *arguments[code + 1 :]]
        return spawn(path, arguments, descriptors)

    util.spawnv_passfds = spawn_with_preamble


def enter_worker() -> None:
    import multiprocessing.util

    vars(builtins)["profile"] = _unchanged
    provide_profile(multiprocessing.util)


def _unchanged(func: Any = None, *_: object, **__: object) -> Any:
    return _unchanged if func is None else func
