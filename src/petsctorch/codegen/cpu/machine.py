"""Turn a written kernel into machine code, once per machine, and call it."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec

import llvmlite
from llvmlite import binding

from petsctorch.codegen import disk_cache
from petsctorch.codegen.cpu import processor
from petsctorch.codegen.cpu.code import OUT_OF_MEMORY, Code
from petsctorch.codegen.cpu.values import Index
from petsctorch.codegen.notice import compiling

Constants = ParamSpec("Constants")
Kernel = Callable[..., int]

_ENTRY_POINT = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_compiler_lock = threading.RLock()
# Memory reports replace this, to tell the compiler's memory from the program's.
around_compiler: Callable[[], AbstractContextManager[None]] = nullcontext


def traced(
    write: Callable[Concatenate[Code, Constants], Index | None],
) -> Callable[Constants, Kernel]:
    """Turn `write(code, *constants)` into a function from the constants to the compiled kernel.

    The constants need a hash and a stable `repr`, which names the kernel in the disk cache. The
    kernel takes integers, floats and addresses, releases the GIL, and returns the integer that
    `write` does, or 0.
    """

    @functools.cache
    def kernel_for(*constants: Any, **keywords: Any) -> Kernel:
        identity = (
            (write.__module__, write.__qualname__, constants, keywords),
            (disk_cache.source_digest(write.__module__), llvmlite.__version__),
            # A cluster's nodes share home folders, but not always processors.
            (binding.get_process_triple(), processor.NAME, processor.FEATURES),
        )
        name = disk_cache.name_for(write.__name__, identity)
        with _compiler_lock, around_compiler():
            stored = disk_cache.read(name)
            if stored is None:
                with compiling(f"the kernel {write.__name__}, once on this machine"):
                    code = Code(name)
                    code.finish(write(code, *constants, **keywords))
                    stored = code.signature.encode() + b"\n" + _object_code(code)
                disk_cache.write(name, stored)
            return _loaded(name, stored)

    return kernel_for  # type: ignore[return-value]


@functools.cache
def _initialise() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()


def _target_machine() -> binding.TargetMachine:
    _initialise()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(processor.NAME, processor.FEATURES, opt=2, jit=True)


def optimised(code: Code) -> binding.ModuleRef:
    machine = _target_machine()
    code.module.triple, code.module.data_layout = machine.triple, str(machine.target_data)
    module = binding.parse_assembly(str(code.module))
    module.verify()
    # The kernel has spelt out its vectors and its unrolling.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _object_code(code: Code) -> bytes:
    module = optimised(code)
    if code.is_scheduled:
        return _target_machine().emit_object(module)
    # LLVM has no such switch for one module.
    binding.set_option("", "--enable-misched=false")
    binding.set_option("", "--disable-post-ra=true")
    try:
        return _target_machine().emit_object(module)
    finally:
        binding.set_option("", "--enable-misched=true")
        binding.set_option("", "--disable-post-ra=false")


@functools.cache
def _engine() -> binding.ExecutionEngine:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())


def _loaded(name: str, stored: bytes) -> Kernel:
    signature, _, object_code = stored.partition(b"\n")
    engine = _engine()
    if not engine.get_function_address(name):
        engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
    run, pack = _ENTRY_POINT(engine.get_function_address(name)), struct.Struct(signature).pack

    def kernel(*arguments: float) -> int:
        result = run(pack(*arguments))
        if result == OUT_OF_MEMORY:
            raise MemoryError(f"the kernel {name} could not allocate its workspace")
        return result

    return kernel
