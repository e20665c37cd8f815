"""Explicit SIMD for Numba kernels that work on several blocks at once, one in each lane.

With the same entry of neighbouring blocks side by side in memory, scalar algorithms vectorise
perfectly at any block size, even one known only at run time. Spelling the vectors out also spares
LLVM the search for them, so these kernels compile quickly.

Vectors support `+ - * /` and `< > == !=` (all false on NaN), and masks `& |`. The right operand may
be a scalar, which is spread over the lanes. Memory is reached through raw pointers, which cost
less to pass than arrays. Nothing checks bounds.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

# Numba's annotations forget that callers omit an intrinsic's first parameter.
intrinsic: Any = extending.intrinsic

_INT32 = ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


def _widened(element: ir.Type, width: int) -> ir.Type:
    # One lane stays a scalar, so that LLVM is free to vectorise the loop around it.
    return element if width == 1 else ir.VectorType(element, width)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, _widened(element, vector.width))


def _split(builder: Any, value: Any) -> list[Any]:
    if not isinstance(value.type, ir.VectorType):
        return [value]
    return [builder.extract_element(value, _INT32(lane)) for lane in range(value.type.count)]


def _joined(builder: Any, elements: list[Any]) -> Any:
    if len(elements) == 1:
        return elements[0]
    vector = ir.Constant(ir.VectorType(elements[0].type, len(elements)), ir.Undefined)
    for lane, element in enumerate(elements):
        vector = builder.insert_element(vector, element, _INT32(lane))
    return vector


def _as_vector(context: Any, builder: Any, value: Any, source: Any, target: _Vector) -> Any:
    if source == target:
        return value
    if not isinstance(source, _Vector):
        return _joined(builder, [context.cast(builder, value, source, target.dtype)] * target.width)
    wider = target.dtype.bitwidth > source.dtype.bitwidth
    if isinstance(source.dtype, types.Float):
        convert = builder.fpext if wider else builder.fptrunc
    elif isinstance(target.dtype, types.Float):
        convert = builder.sitofp if source.dtype.signed else builder.uitofp
    else:
        convert = (
            (builder.sext if source.dtype.signed else builder.zext) if wider else builder.trunc
        )
    return convert(value, context.get_value_type(target))


def _vector_at(context: Any, builder: Any, base: Any, index: Any, stored: _Vector) -> Any:
    return builder.bitcast(builder.gep(base, [index]), context.get_value_type(stored).as_pointer())


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Return the integer `address` as a pointer to `dtype`, a NumPy scalar type."""
    result = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.intp, dtype), emit


@intrinsic
def shifted(_: Any, base: Any, index: Any) -> Any:
    """Return a pointer to `base[index]`."""
    return base(base, types.intp), lambda _, builder, __, values: builder.gep(values[0], values[1:])


@intrinsic
def on_stack(_: Any, count: Any, dtype: Any) -> Any:
    """Return a pointer to `count` uninitialised elements. Call it outside any loop."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        memory = builder.alloca(context.get_value_type(dtype.instance_type), size=values[0])
        memory.align = 64
        return memory

    return types.CPointer(dtype.instance_type)(types.intp, dtype), emit


@intrinsic
def prefetch(_: Any, base: Any, index: Any) -> Any:
    """Start to fetch the cache line of `base[index]`, which may lie outside any array."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = builder.bitcast(builder.gep(values[0], values[1:]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])
        return context.get_dummy_value()

    return types.void(base, types.intp), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, dtype: Any, width: Any) -> Any:
    """Return a vector of zeros. `width` must be a constant."""
    result = _Vector(dtype.instance_type, width.literal_value)
    return result(dtype, width), lambda context, *_: context.get_constant_null(result)


@intrinsic
def lane_numbers(_: Any, like: Any) -> Any:
    """Return the int64 vector 0, 1, 2, ... with as many lanes as `like`."""

    def emit(_: Any, builder: Any, *__: Any) -> Any:
        return _joined(builder, [ir.IntType(64)(lane) for lane in range(like.width)])

    return _Vector(types.int64, like.width)(like), emit


@intrinsic
def load(_: Any, base: Any, index: Any, like: Any) -> Any:
    """Return the elements from `base[index]` on, converted to the type of the vector `like`."""
    stored = _Vector(base.dtype, like.width)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        value = builder.load(_vector_at(context, builder, values[0], values[1], stored), align=1)
        return _as_vector(context, builder, value, stored, like)

    return like(base, types.intp, like), emit


@intrinsic
def store(_: Any, base: Any, index: Any, vector: Any) -> Any:
    """Write `vector` from `base[index]` on. Floats convert to floats, integers to anything."""
    stored = _Vector(base.dtype, vector.width)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        value = _as_vector(context, builder, values[2], vector, stored)
        builder.store(value, _vector_at(context, builder, values[0], values[1], stored), align=1)
        return context.get_dummy_value()

    return types.void(base, types.intp, vector), emit


@intrinsic
def gather(_: Any, base: Any, indices: Any) -> Any:
    """Return `base[indices]`. Scalar loads beat the gather instruction on most processors."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        places = [builder.gep(values[0], [index]) for index in _split(builder, values[1])]
        return _joined(builder, [builder.load(place) for place in places])

    return _Vector(base.dtype, indices.width)(base, indices), emit


@intrinsic
def scatter(_: Any, base: Any, indices: Any, vector: Any) -> Any:
    """Set `base[indices] = vector`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        for index, element in zip(*(_split(builder, value) for value in values[1:]), strict=True):
            builder.store(element, builder.gep(values[0], [index]))
        return context.get_dummy_value()

    return types.void(base, indices, vector), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Return `chosen`, a vector or a scalar, in the lanes of `mask`, else the vector `other`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _as_vector(context, builder, values[1], signature.args[1], other)
        return builder.select(values[0], first, values[2])

    return other(mask, chosen, other), emit


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    """Say whether any lane of `mask` is true."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(mask.width))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), emit


def _float_function(name: str) -> Any:
    @intrinsic
    def function(_: Any, vector: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
            suffix = f"v{vector.width}" * (vector.width > 1) + f"f{vector.dtype.bitwidth}"
            kind = ir.FunctionType(values[0].type, [values[0].type])
            callee = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}")
            return builder.call(callee, values)

        return vector(vector), emit

    return function


magnitude = _float_function("fabs")
square_root = _float_function("sqrt")


def _define(function: Any, on_floats: str, on_integers: str, compares: bool = False) -> None:
    """Teach Numba a binary operator, without the compilation that each `overload` would cost."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, operands: Any, _: Any) -> Any:
            if len(operands) != 2 or not isinstance(operands[0], _Vector):
                return None
            left = operands[0]
            return (_Vector(types.boolean, left.width) if compares else left)(*operands)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = signature.args
        operands = values[0], _as_vector(context, builder, values[1], right, left)
        floating = isinstance(left.dtype, types.Float)
        if compares:
            return (builder.fcmp_ordered if floating else builder.icmp_signed)(on_floats, *operands)
        return getattr(builder, on_floats if floating else on_integers)(*operands)

    for right in (_Vector, types.Number):
        lower_builtin(function, _Vector, right)(emit)


for _name, _instructions in {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", "sdiv"),
    "and": ("and_", "and_"),
    "or": ("or_", "or_"),
}.items():
    _define(getattr(operator, f"__{_name}__"), *_instructions)
    _define(getattr(operator, f"__i{_name}__"), *_instructions)
for _name, _sign in {"lt": "<", "gt": ">", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), _sign, _sign, compares=True)
