"""Have whole solves take their path for CUDA, on a PETSc whose Vecs are really the host's."""

import contextlib
from unittest import mock

import torch

from petsctorch.bridge import devices, staging, streams, tensor
from petsctorch.runtime import device as choice
from support.gpu.placement import answering, following_devices, placed

_ANSWERS = {
    choice.missing_for_cuda: lambda *, in_petsc: [],
    choice.petsc_has_cuda: lambda: False,
    devices.vec_type_for: lambda device: "standard",
    devices.aij_type_for: lambda device: "aij",
    devices.device_of: lambda thing: torch.device("cuda", 0),
    streams._two_streams: lambda device: None,
    staging.host_buffer: lambda count, dtype, device: torch.empty(count, dtype=dtype),
    staging.wait_for: lambda device: None,
    tensor._gpu_address: lambda vec, mode: 0,
}


@contextlib.contextmanager
def following_vecs(**options):
    """As `following_devices`, with the tensors of all Vecs on the device."""
    exported = tensor.from_dlpack
    with contextlib.ExitStack() as stack:
        for function, answer in _ANSWERS.items():
            stack.enter_context(answering(function, answer))
        stack.enter_context(mock.patch.object(torch.cuda, "device_count", lambda: 1))
        stack.enter_context(mock.patch.object(tensor, "from_dlpack", lambda c: placed(exported(c))))
        yield stack.enter_context(following_devices(**options))
