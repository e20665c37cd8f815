"""Block ILU(0), its modified variant and symmetric block Gauss-Seidel: one algorithm.

A matrix of blocks A[i, j] is replaced by M = (D + L) D⁻¹ (D + U), where D is block diagonal and
the strict triangles L and U, the couplings, keep A's pattern. Each row i starts as A's. Then for
each of its couplings L[i, k] in ascending k, and each coupling U[k, j] of row k,

    E = L[i, k] D[k]⁻¹ U[k, j],
    block (i, j) -= E   if the pattern has that block,
    D[i] -= ω E         if not.

ω = 0 is ILU(0), and ω = 1 is modified ILU, which keeps A's row sums. It adds ω of each coupling to
another rank to D[i] as well. Gauss-Seidel skips the elimination. Two sweeps give z = M⁻¹ x:

    y[i] = D[i]⁻¹ (x[i] - Σ L[i, k] y[k])   for ascending i,
    z[i] = y[i] - D[i]⁻¹ Σ U[i, j] z[j]     for descending i.

See Y. Saad, Iterative Methods for Sparse Linear Systems, 2nd edition, SIAM, 2003, chapter 10.

D is kept as its inverses. A coupling changes only where three rows are all coupled to each other,
so elsewhere one that is diagonal stays so. `BlockFactors` chooses between two storages:
`_compressed.py` takes any pattern on any device, and `_star.py` needs no indices.
"""

from petsctorch.kernels.ilu._factors import BlockFactors
from petsctorch.kernels.ilu._protocol import Beyond, Method

__all__ = ["Beyond", "BlockFactors", "Method"]
