"""Run the code for a device where there is none."""

import torch

# torch counts this as a device other than "cpu", so it takes every path that a GPU does for not
# being the host: staging buffers, and Fields of tensors.
ELSEWHERE = "cpu:0"


def no_unplaced_tensors():
    """Return a context in which a tensor that is made without naming a device has no values.

    Beside a GPU's tensors it would lie on the host. Here, using it with real ones fails.
    """
    return torch.device("meta")
