"""Turn a pointwise torch function into scalar code that Numba can compile."""
