"""Compile kernels with no GPU, exactly as their launches would, and inspect the result."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from petsctorch.codegen.triton import launch

_LARGEST_WITHOUT_SPILLS = 8
# What every GPU gives a program. A kernel that wants more compiles, and fails only when loaded.
_SHARED_BYTES = 48 << 10


def _resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, local = (
        int(re.search(rf"{k}:(\d+)", text)[1]) for k in ("REG", "STACK", "LOCAL")
    )
    return {"registers": registers, "spilled_bytes": stack + local}


def _inspected(compiled, arguments, constants):
    code = compiled.asm["ttir"]
    found = _resources(compiled.asm["cubin"])
    found["exchanges"] = compiled.asm["ttgir"].count("ttg.convert_layout")
    name = f"{compiled.name} {constants}"
    found["shared_bytes"] = compiled.metadata.shared
    assert found["shared_bytes"] <= _SHARED_BYTES, f"{name} needs too much shared memory: {found}"
    # CUDA's sine and cosine keep a table on the stack, for huge arguments.
    if (
        not re.search(r"math\.(sin|cos)", code)
        and constants.get("N", constants.get("R", 0)) <= _LARGEST_WITHOUT_SPILLS
    ):
        assert not found["spilled_bytes"], f"{name} spills registers: {found}"
    assert not re.search(r"arith\.muli .*i32>? loc", code), f"{name} multiplies 32-bit indices"
    if not any(getattr(a, "itemsize", 8) < 8 and a.is_floating_point() for a in arguments):
        assert "f32" not in code, f"{name} passes through float32"
    return found


def compiler_for(architecture, report):
    """Return what compiles a launch for, say, "sm_90", and lists a new binary in `report`."""
    target, seen = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32), set()
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )

    def compile_only(kernel, programs, *arguments, **constants):
        compiled = kernel.jitted.run(
            *arguments, grid=(programs,), warmup=True, **constants, **kernel.options
        )
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            figures = _inspected(compiled, arguments, constants)
            report.append({"kernel": kernel.name, "constants": constants, **figures})

    return compile_only


@contextlib.contextmanager
def compiling_for(architecture, report):
    """Make launches go to that compiler alone."""
    compiler = compiler_for(architecture, report)

    def compile_only(kernel, *arguments, **constants):
        compiler(kernel, *arguments, **constants)
        if kernel.name.startswith("factor_"):  # What follows needs the factors: the twin's will do.
            raise launch.NotLaunched

    with (
        mock.patch.object(launch.Kernel, "__call__", compile_only),
        mock.patch.object(launch, "warn_without_triton"),
    ):
        yield
