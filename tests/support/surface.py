"""Print the public surface as JSON. It starts MPI, so it runs as a program.

At a release, its output replaces `tests/samples/surface.json`.
"""

import contextlib
import importlib
import inspect
import io
import json
import re

import petsctorch
import petsctorch.claw
import petsctorch.kernels


def parameters(function):
    """Return them as in a `def`, unannotated, with a / after each that takes no keyword."""
    found, is_by_keyword = [], False
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not is_by_keyword:
            found.append("*")
        is_by_keyword |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        found.append(re.sub(r" at 0x\w+", "", str(each.replace(annotation=each.empty))))
        if each.kind == each.POSITIONAL_ONLY:
            found.append("/")
    return found


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("petsctorch")


def described(path, thing):
    yield path, parameters(thing) if inspect.isfunction(thing) and is_ours(thing) else None
    if inspect.isclass(thing) and is_ours(thing):
        # A member may move to a base class from another library, but none of those is listed.
        for name in {name for base in thing.__mro__ if is_ours(base) for name in vars(base)}:
            if name == "__init__" or not name.startswith("_"):
                member = getattr(thing, name)
                yield from described(f"{path}.{name}", getattr(member, "__func__", member))


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        importlib.import_module(f"petsctorch.cli.{command}").main(["--help"])
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text.getvalue()))


def surface():
    found = {}
    for module in (petsctorch, petsctorch.kernels, petsctorch.claw):
        for name in module.__all__:
            found.update(described(f"{module.__name__}.{name}", getattr(module, name)))
    for name in ("BlockJacobi", "LowRank", "Line", "BlockILU"):
        for option in getattr(petsctorch, name)()._known.values():
            found[f"{name} {option.flag('')}={option.default}"] = None
    for command in ("run", "solve", "claw", "memory", "bench", "doctor"):
        found |= {f"petsctorch {command} {flag}": None for flag in flags(command)}
    return found


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
