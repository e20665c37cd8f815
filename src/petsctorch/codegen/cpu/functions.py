"""Elementary functions of float64 vectors, each within a few roundings.

The C library takes one lane at a time. So the exponential and the logarithm, which are most of the
cost of chemistry and of networks, are Taylor series here, after the usual reductions of range.
"""

import math
import sys
from collections.abc import Sequence

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.values import Kind, Value, joined, maximum, minimum, where

# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = 1.9082149292705877e-10
# Adding this leaves a small number, rounded to an integer, in the last bits.
_ROUNDER = 1.5 * 2**52
_FRACTION_BITS, _BIAS = 52, 1023


def from_library(name: str, *operands: Value) -> Value:
    """Call a function of the C library on each lane."""
    code, real = operands[0].code, Kind("float64")
    lanes = zip(*([lane.raw for lane in operand.lanes()] for operand in operands), strict=True)
    return joined([Value(code, code.external(name, real.llvm, *lane), real) for lane in lanes])


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Σ coefficients[k] x^k, by Horner's rule on the even and odd terms side by side."""
    square, halves = x * x, []
    for terms in (coefficients[::2], coefficients[1::2]):
        total = x.code.value(terms[-1], x.kind)
        for coefficient in terms[-2::-1]:
            total = total * square + coefficient
        halves.append(total)
    return halves[0] + x * halves[1]


def _reduced(x: Value) -> tuple[Value, Value]:
    """Return the integer k and the p with e^x = 2^k (1 + p), for |x| < 1000."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    k = shifted - _ROUNDER
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    p = r + r * r * _polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])
    return shifted.bits_as("int64") << 32 >> 32, p


def _two_to_the(k: Value) -> Value:
    return (k + _BIAS << _FRACTION_BITS).bits_as("float64")


def exp(code: Code, x: Value) -> Value:
    k, p = _reduced(minimum(maximum(x, -750), 750))
    # In two steps, the result overflows and underflows as it should.
    return (1 + p) * _two_to_the(k >> 1) * _two_to_the(k - (k >> 1))


def expm1(code: Code, x: Value) -> Value:
    k, p = _reduced(minimum(maximum(x, -50), 710))
    half = _two_to_the(k - 1)
    return (half * p + (half - 0.5)) * 2


def tanh(code: Code, x: Value) -> Value:
    grown = expm1(code, minimum(2 * abs(x), 50))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(code: Code, x: Value) -> Value:
    """With x = 2^k (1 + f) and s = f / (2 + f), log x = k ln 2 + 2 (s + s³/3 + s⁵/5 + ...)."""
    is_subnormal = x < sys.float_info.min
    bits = where(is_subnormal, x * 2.0**64, x).bits_as("int64") & (1 << 63) - 1
    exponent = bits - code.value(math.sqrt(0.5)).bits_as("int64") >> _FRACTION_BITS
    f = (bits - (exponent << _FRACTION_BITS)).bits_as("float64") - 1
    k = exponent.to("int32").to("float64") - where(is_subnormal, 64.0, 0.0)
    s = f / (2 + f)
    rest = s * s * _polynomial(s * s, [2 / n for n in range(3, 24, 2)])
    # As 2 s = f - s f, the largest term is exact.
    result = k * _LN2_HIGH + (f - (s * (f - rest) - k * _LN2_LOW))
    special = where(x.equals(0), -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(code: Code, x: Value) -> Value:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return log(code, rounded) + where(lost.is_finite(), lost, 0)
