"""Move batches to a device and back, so that copying one overlaps computing another."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Waits until the results have reached the host, and returns them.
Arrival = Callable[[], list[Tensor]]


class Transfers:
    """Copies that are done when they return."""

    # How many batches' results may still be on their way when the next batch starts.
    lag = 0
    # How many times a batch's bytes the host may hold at once.
    copies = 1

    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def send(self, batch: Tensor) -> Tensor:
        return batch.to(self._device)

    def fetch(self, results: Sequence[Tensor]) -> Arrival:
        arrived = [result.cpu().resolve_conj() for result in results]
        return lambda: arrived


class CudaTransfers(Transfers):
    """Uploads on a stream of their own, beside the last batch's kernels and download.

    Downloads stay on the function's stream, which may therefore reuse a result's memory.
    """

    lag = 1
    # Two batches are under way, in pinned buffers that torch rounds up to a power of two.
    copies = 4

    def __init__(self, device: torch.device) -> None:
        if not torch.cuda.is_available():
            lack = "finds no GPU or driver" if torch.version.cuda else "was built without CUDA"
            raise ValueError(f"batches cannot go to {device}: torch {torch.__version__} {lack}")
        super().__init__(device)
        self._uploads = torch.cuda.Stream(device)

    def send(self, batch: Tensor) -> Tensor:
        if not batch.is_cpu:
            return super().send(batch)
        # Always a copy: the stack may be `out` too. Torch holds it until the upload has ended.
        pinned = torch.empty_like(batch, pin_memory=True).copy_(batch)
        with torch.cuda.stream(self._uploads):
            sent = pinned.to(self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._uploads)
        sent.record_stream(computing)
        return sent

    def fetch(self, results: Sequence[Tensor]) -> Arrival:
        arriving = [r.resolve_conj().to("cpu", non_blocking=True, copy=True) for r in results]
        events = [torch.cuda.current_stream(r.device).record_event() for r in results if r.is_cuda]

        def arrival() -> list[Tensor]:
            for event in events:
                event.synchronize()
            return arriving

        return arrival


def transfers_to(device: torch.device | str | None) -> Transfers:
    device = None if device is None else torch.device(device)
    return CudaTransfers(device) if device and device.type == "cuda" else Transfers(device)
