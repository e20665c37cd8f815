"""A kernel is Python that runs once, at compile time, and leaves LLVM code behind.

Python's own loops and branches thus unroll and choose while the kernel is written, and those of
`Code` run with it. A Value made inside one of the latter is valid only there: a Variable or a Tile
carries it out.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from llvmlite import ir

from petsctorch.codegen.cpu.memory import Pointer, Tile, Variable
from petsctorch.codegen.cpu.values import INDEX, TRUTH, Index, Kind, Number, Value

Result = TypeVar("Result")

OUT_OF_MEMORY = -(1 << 63)

_BYTES, _VOID = ir.IntType(8).as_pointer(), ir.VoidType()
_CACHE_LINE = 64
# Threads have small stacks.
_LARGEST_ON_STACK = 1 << 15


class Loop:
    """Ways out of a loop's body, on a scalar condition."""

    def __init__(self, code: "Code", again: ir.Block, after: ir.Block) -> None:
        self._code, self._again, self._after = code, again, after

    def break_if(self, condition: Value) -> None:
        self._code.jump_if(condition, self._after)

    def continue_if(self, condition: Value) -> None:
        self._code.jump_if(condition, self._again)


class Code:
    """The kernel being written. It takes its arguments in the order in which it asks for them."""

    def __init__(self, name: str) -> None:
        self.module = ir.Module(name)
        self.signature = ""
        # Whether `span` unrolls.
        self.unrolled = True
        # Whether LLVM reorders the instructions, which takes the square of a stretch's length.
        self.is_scheduled = True
        # Whether a product and a sum may round as one.
        self.may_fuse = True
        self.loops: list[Loop] = []
        self._known: dict[Any, Any] = {}
        self._subroutines: dict[Any, ir.Function] = {}
        self._begin(ir.Function(self.module, ir.FunctionType(INDEX.llvm, [_BYTES]), name))
        self._arguments = self.builder.function.args[0]
        self._exit = self.builder.append_basic_block()
        self._result = Variable(self.value(0))
        self._allocations: list[Variable] = []

    def _begin(self, function: ir.Function) -> None:
        function.attributes.add("nounwind")
        self._entry = function.append_basic_block()
        body = function.append_basic_block()
        ir.IRBuilder(self._entry).branch(body)
        self.builder = ir.IRBuilder(body)

    def _argument(self, dtype: str) -> Value:
        with self.builder.goto_block(self._entry):
            raw = self.builder.bitcast(self._arguments, Kind(dtype).llvm.as_pointer())
            value = Pointer(self, raw, dtype)[len(self.signature)]
        self.signature += "d" if dtype == "float64" else "q"
        return value

    def integer(self) -> Value:
        return self._argument("int64")

    def integers(self, count: int) -> list[Value]:
        return [self.integer() for _ in range(count)]

    def real(self) -> Value:
        return self._argument("float64")

    def pointer(self, dtype: str) -> Pointer:
        """Take an address as the next argument."""
        return Pointer.at(self.integer(), dtype)

    def value(self, number: Number, kind: Kind | None = None) -> Value:
        """Return a Python number or a Value as a Value of `kind`, or by default of its own."""
        if isinstance(number, Value):
            return number if kind is None else number.to(kind)
        if kind is None:
            is_real = isinstance(number, float)
            kind = Kind("float64") if is_real else TRUTH if isinstance(number, bool) else INDEX
        element = Kind(kind.dtype).llvm(float(number) if kind.is_real else int(number))
        return Value(self, element if kind.width == 1 else kind.llvm([element] * kind.width), kind)

    def once(self, key: Hashable, write: Callable[[], Result]) -> Result:
        """Return what `write` does, and write it only once in each stretch with no branch."""
        key = self.builder.block, key
        if key not in self._known:
            self._known[key] = write()
        return self._known[key]

    def variable(self, first: Number, kind: Kind | None = None) -> Variable:
        return Variable(self.value(first, kind))

    def lane_numbers(self, width: int) -> Value:
        kind = Kind("int64", width)
        return Value(self, kind.llvm(list(range(width)) if width > 1 else 0), kind)

    def table(self, numbers: Iterable[float], dtype: str) -> Pointer:
        """Return constants that the kernel can index when it runs."""
        element = Kind(dtype).llvm
        entries = [element(number) for number in numbers]
        array = ir.ArrayType(element, len(entries))
        table = ir.GlobalVariable(self.module, array, self.module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage = array(entries), True, "private"
        return Pointer(self, self.builder.bitcast(table, element.as_pointer()), dtype)

    def slot(self, kind: Kind, count: int = 1) -> Pointer:
        with self.builder.goto_block(self._entry):
            return Pointer(self, self.builder.alloca(kind.llvm, count), kind.dtype)

    def scratch(self, count: Index, dtype: str) -> Pointer:
        """Return uninitialised memory, aligned to a cache line, for the rest of the call.

        Unless `count` is small and known, ask outside any loop or subroutine.
        """
        kind = Kind(dtype)
        if isinstance(count, int) and count * kind.itemsize <= _LARGEST_ON_STACK:
            memory = self.slot(kind, max(count, 1))
            memory.raw.align = _CACHE_LINE
            return memory
        assert not self.loops and self.builder.function is self._exit.function
        size = (self.value(count * kind.itemsize) // _CACHE_LINE + 1) * _CACHE_LINE
        raw = self.external("aligned_alloc", _BYTES, INDEX.llvm(_CACHE_LINE), size.raw)
        memory = Pointer(self, self.builder.bitcast(raw, kind.llvm.as_pointer()), dtype)
        allocation = self.variable(memory.address)
        with self.builder.goto_block(self._entry):
            allocation.value = 0
        self._allocations.append(allocation)
        self.return_if(memory.address.equals(0), OUT_OF_MEMORY)
        return memory

    def tile(self, kind: Kind, rows: Index, columns: Index = 1) -> Tile:
        """Return an uninitialised tile in `scratch`."""
        return Tile(self.scratch(rows * columns * kind.width, kind.dtype), kind, columns)

    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        """Write the body once, as a loop over this range. `loops[-1]` has the ways out of it."""
        counter, stop = self.variable(start), self.value(stop)
        with self.repeat() as loop:
            index = counter.value
            loop.break_if(index >= stop if step > 0 else index <= stop)
            counter.value = index + step
            yield index

    def span(self, start: Index, stop: Index, step: int = 1) -> Iterable[Index]:
        """Count through a range: unrolled if its ends are known and `unrolled`, else as a loop."""
        if self.unrolled and isinstance(start, int) and isinstance(stop, int):
            return range(start, stop, step)
        return self.loop(start, stop, step)

    @contextmanager
    def repeat(self) -> Iterator[Loop]:
        """Write a loop that goes on until `break_if`."""
        again, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.branch(again)
        self.builder.position_at_end(again)
        self.loops.append(Loop(self, again, after))
        yield self.loops[-1]
        self.loops.pop()
        self.builder.branch(again)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value | bool, *, likely: bool | None = None) -> Iterator[None]:
        """Write work that is done only if `condition` holds, in any lane."""
        with self.builder.if_then(self.value(condition).any().raw, likely):
            yield

    def either(self, condition: Value) -> Iterator[bool]:
        """Write the body twice, for True and for False; `condition` picks the one that runs."""
        with self.builder.if_else(condition.any().raw) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    def jump_if(self, condition: Value, block: ir.Block) -> None:
        onward = self.builder.append_basic_block()
        self.builder.cbranch(condition.raw, block, onward)
        self.builder.position_at_end(onward)

    def return_if(self, condition: Value, result: Index) -> None:
        self._result.value = result
        self.jump_if(condition, self._exit)

    def call(self, body: Callable[..., Any], *arguments: Any, returns: Kind | None = None) -> Any:
        """Call `body(code, *arguments)` as a subroutine, which is written and compiled only once.

        Values, Pointers and Tiles, also in tuples, are passed when it runs; any other argument is
        a constant. It must use no Value from outside.
        """
        passed: list[Any] = []
        shape = _taken_apart(arguments, passed)
        if (body, shape, self.unrolled) not in self._subroutines:
            kind = ir.FunctionType(returns.llvm if returns else _VOID, [raw.type for raw in passed])
            function = ir.Function(self.module, kind, self.module.get_unique_name("subroutine"))
            function.linkage = "internal"
            function.attributes.add("noinline")
            self._subroutines[body, shape, self.unrolled] = function
            caller = self.builder, self._entry, self.loops
            self._begin(function)
            self.loops = []
            result = body(self, *_rebuilt(self, shape, iter(function.args)))
            self.builder.ret(result.raw) if returns else self.builder.ret_void()
            self.builder, self._entry, self.loops = caller
        raw = self.builder.call(self._subroutines[body, shape, self.unrolled], passed)
        return Value(self, raw, returns) if returns else None

    def external(self, name: str, result: ir.Type, *operands: Any) -> Any:
        """Call one of LLVM's intrinsics or a function of the C library, on raw operands."""
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.builder.call(function, operands)

    def finish(self, result: Index | None) -> None:
        self._result.value = 0 if result is None else result
        self.builder.branch(self._exit)
        self.builder.position_at_end(self._exit)
        for allocation in self._allocations:
            self.external("free", _VOID, Pointer.at(allocation.value, "uint8").raw)
        self.builder.ret(self._result.value.raw)


def _taken_apart(argument: Any, passed: list[Any]) -> tuple[Any, Any]:
    """Add what is known only at run time to `passed`, and return a description of the rest."""
    if isinstance(argument, Value | Pointer):
        passed.append(argument.raw)
        return type(argument), argument.kind if isinstance(argument, Value) else argument.dtype
    if isinstance(argument, Tile):
        return Tile, (argument.kind, _taken_apart((argument.pointer, argument.steps), passed))
    if isinstance(argument, tuple):
        return type(argument), tuple(_taken_apart(each, passed) for each in argument)
    return None, argument


def _rebuilt(code: Code, shape: tuple[Any, Any], passed: Iterator[Any]) -> Any:
    form, detail = shape
    if form in (Value, Pointer):
        return form(code, next(passed), detail)
    if form is Tile:
        pointer, steps = _rebuilt(code, detail[1], passed)
        return Tile(pointer, detail[0], steps=steps)
    if form is None:
        return detail
    parts = [_rebuilt(code, each, passed) for each in detail]
    return tuple(parts) if form is tuple else form(*parts)
