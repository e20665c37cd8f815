import torch


def robertson(y):
    a, b, c = y.unbind(-1)
    first, second = 0.04 * a - 1e4 * b * c, 3e7 * b * b
    return torch.stack([-first, first - second, second], dim=-1)


def during(t, start, end):
    """Return (..., 1): 1 between two times, and 0 outside."""
    return ((t > start) & (t < end)).double()[..., None]
