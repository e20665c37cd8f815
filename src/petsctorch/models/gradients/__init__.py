"""Solves of a model that torch can differentiate.

`trajectory` and `steady` run a model's own solver on a `problem`, its copy at one moment, and
`node` joins the result to autograd. The backward passes are `sweep`, which takes PETSc's TSAdjoint
over a `tape`, and `steady_adjoint`. Both get the rate's derivatives by its inputs as `products`.
"""
