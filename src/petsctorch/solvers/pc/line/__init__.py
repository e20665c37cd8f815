"""The preconditioner that solves along grid lines."""
