"""Write a program in the CPU's language, with one cell in each lane."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from petsctorch.codegen.cpu import functions
from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.values import Kind, Value, where
from petsctorch.codegen.graph import COMPARISONS
from petsctorch.codegen.program import Program, Step


class Array(Protocol):
    """Has a vector for each entry, as a Tile does, or a number for all lanes, as a Pointer does.

    `Code.call` must be able to pass it.
    """

    def __getitem__(self, place: int, /) -> Value: ...

    def __setitem__(self, place: int, value: Value, /) -> None: ...


# LLVM's time grows faster than a function's length, so long programs are cut into pieces.
_STEPS_IN_A_PIECE = 600
_MOST_SCHEDULED = 200
_LEAVES = ("read", "zero", "one")


def _subroutine(body: Callable[[Code, Value], Value]) -> Callable[[Value], Value]:
    return lambda x: _in_float64(x.code, body, x)


def _in_float64(code: Code, body: Callable[..., Value], *arguments: Value | str) -> Value:
    kind = next(each.kind for each in arguments if isinstance(each, Value))
    wide = [each.to("float64") if isinstance(each, Value) else each for each in arguments]
    return code.call(body, *wide, returns=kind.of("float64")).to(kind)


def _extreme(is_first: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: where(is_first(a, b) | a.differs(a), a, b)  # A NaN on either side wins.


_FORMS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "neg", "abs", "gt", "ge")},
    **{name: _subroutine(getattr(functions, name)) for name in ("exp", "expm1", "tanh")},
    **{name: _subroutine(getattr(functions, name)) for name in ("log", "log1p")},
    "div": operator.truediv,
    "eq": Value.equals,
    "where": lambda condition, a, b: where(condition.differs(0), a, b),
    "sqrt": Value.sqrt,
    "floor": lambda x: x.intrinsic("floor"),
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
}


def _by_lanes(code: Code, name: str, *operands: Value) -> Value:
    return functions.from_library(name, *operands)


def _applied(code: Code, operation: str, operands: Sequence[Value]) -> Value:
    if operation not in _FORMS:
        return _in_float64(code, _by_lanes, operation, *operands)
    result = _FORMS[operation](*operands)
    return where(result, code.value(1, operands[0].kind), 0) if operation in COMPARISONS else result


class Emitter:
    """Writes the steps of one program wherever it is called. Make it outside any loop.

    Steps that need only the arrays named in `shared` are done once, by `prepare`, on scalars.
    """

    def __init__(self, code: Code, program: Program, kind: Kind, shared: Sequence[str]) -> None:
        self._code, self._steps, self._kind = code, program.steps, kind
        steps = program.steps
        is_shared: list[bool] = []
        code.is_scheduled &= len(steps) <= _MOST_SCHEDULED
        code.may_fuse &= program.may_fuse
        for step in steps:
            is_own = step.operation == "write" or (step.array and step.array not in shared)
            is_shared.append(not is_own and all(is_shared[each] for each in step.operands))
        computed = [at for at, step in enumerate(steps) if step.operation not in _LEAVES]
        self._once = _pieces([at for at in computed if is_shared[at]])
        self._each = _pieces([at for at in computed if not is_shared[at]])
        # Results that leave their piece pass through memory.
        piece_of = {at: n for n, piece in enumerate(self._once + self._each) for at in piece}
        leaving = {
            operand
            for at in computed
            for operand in steps[at].operands
            if piece_of.get(operand, piece_of[at]) != piece_of[at]
        }
        self._slots = {
            at: (is_shared[at], slot)
            for wanted in (True, False)
            for slot, at in enumerate(sorted(at for at in leaving if is_shared[at] == wanted))
        }
        scalars = sum(is_shared[at] for at in leaving)
        self._memory = code.tile(kind, len(leaving) - scalars), code.scratch(scalars, kind.dtype)

    def prepare(self, arrays: Mapping[str, Array]) -> None:
        """Do the shared steps, given at least the shared arrays."""
        self._write(self._once, Kind("float64"), arrays, in_line=True)

    def __call__(self, arrays: Mapping[str, Array], *, in_line: bool = True) -> None:
        """Compute the outputs, which must overlap no input. Calls out of line share their code."""
        self._write(self._each, self._kind, arrays, in_line)

    def _write(
        self, pieces: list[tuple[int, ...]], kind: Kind, arrays: Mapping[str, Array], in_line: bool
    ) -> None:
        for piece in pieces:
            arguments = piece, kind, self._memory, tuple(arrays.items())
            if in_line and len(pieces) == 1:
                self._write_piece(self._code, *arguments)
            else:
                self._code.call(self._write_piece, *arguments)

    def _write_piece(
        self,
        code: Code,
        piece: tuple[int, ...],
        kind: Kind,
        memory: tuple[Tile, Pointer],
        named: tuple[tuple[str, Array], ...],
    ) -> None:
        arrays = dict(named)

        @functools.cache
        def fetched(at: int) -> Value:
            step: Step = self._steps[at]
            if step.operation == "read":
                return arrays[step.array][step.place].to(kind)
            if step.operation in _LEAVES:
                return code.value(float(step.operation == "one"), kind)
            is_shared, slot = self._slots[at]
            return memory[is_shared][slot].to(kind)

        values: dict[int, Value] = {}
        for at in piece:
            operation, operands, array, place = self._steps[at]
            given = [values[each] if each in values else fetched(each) for each in operands]
            if operation == "write":
                arrays[array][place] = given[0]
                continue
            values[at] = _applied(code, operation, given)
            if at in self._slots:
                is_shared, slot = self._slots[at]
                memory[is_shared][slot] = values[at]


def _pieces(steps: list[int]) -> list[tuple[int, ...]]:
    starts = range(0, len(steps), _STEPS_IN_A_PIECE)
    return [tuple(steps[start : start + _STEPS_IN_A_PIECE]) for start in starts]
