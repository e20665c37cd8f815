"""Stencil products in plain torch."""

from collections.abc import Sequence

import torch

from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND, Term


def prepare(terms: Sequence[Term], sources: Sequence[tuple[int, ...]]) -> Sequence[Term]:
    return terms


def multiply(plan: Sequence[Term], sources: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    out.zero_()
    for term in plan:
        target, x = out[term.box(term.target)], sources[term.source][term.box(term.origin)]
        coefficient = term.coefficient
        if term.entry:
            target[..., term.entry[0]].addcmul_(coefficient, x[..., term.entry[1]])
        elif coefficient.ndim == 3 + FULL_KIND:
            for column in range(x.shape[-1]):
                target.addcmul_(coefficient[..., column], x[..., column, None])
        elif coefficient.ndim == 3 + DIAGONAL_KIND:
            target.addcmul_(coefficient, x)
        else:
            target.addcmul_(coefficient[..., None], x)
