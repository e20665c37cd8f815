"""Map a function over a stack that is larger than memory."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from petsctorch.codegen.tracing.weights import Watcher, by_description
from petsctorch.kernels.batches._stacks import Stack
from petsctorch.kernels.batches._transfers import Arrival, Transfers, transfers_to
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.runtime.gradients import warn_of_no_gradient

# A batch's inputs and results get this share of the budget. The rest is for the function's
# workspace, a mapped file's window and what the allocator keeps.
_BATCH_SHARE = 0.3

Progress = Callable[[int, int], object]


def map_batches(
    function: Callable[..., Any],
    /,
    *stacks: Any,
    out: Any,
    budget: int,
    device: torch.device | str | None = None,
    progress: bool | Progress = False,
) -> Any:
    """Store `function(*batches)` in `out`, batch by batch, within `budget` bytes. Return `out`.

    Each stack, and `out`, is a tensor, an array or the path of a .npy file, and is split along
    its first dimension; a stack of length 1 goes with every batch. `out` is a tuple if the
    function returns one, and may be one of the stacks. Batches are moved to `device`; to a
    GPU, each travels while the one before is computed.

    If memory runs out, the batch is halved and tried again, so the function must not change its
    arguments. `progress` is True for a bar, or is called with the blocks done and their total.
    """
    targets = out if isinstance(out, tuple | list) else (out,)
    if not stacks or not targets:
        raise TypeError("map_batches needs at least one stack and one out")
    inputs = [Stack(stack, f"stack {i}") for i, stack in enumerate(stacks)]
    outputs = [Stack(target, "out", writable=True) for target in targets]
    total = _common_length(inputs, outputs)
    transfers = transfers_to(device)
    blocks = max(1, _batch_length([*inputs, *outputs], budget) // transfers.copies)
    under_way: list[tuple[int, int, Arrival]] = []

    def store_all_but(newest: int) -> None:
        while len(under_way) > newest:
            start, stop, arrival = under_way.pop(0)
            results = arrival()
            for output in outputs:
                output.write(start, results.pop(0))
            _trim_heap()
            report(stop, total)

    warn_of_no_gradient("map_batches", {f"stack {i}": stack for i, stack in enumerate(stacks)})
    begun, watcher, is_watched = 0, Watcher(), torch.is_grad_enabled()

    def watched(*batches: Tensor) -> Any:
        with watcher if is_watched and not begun else nullcontext():
            return function(*batches)

    with torch.no_grad(), _reporter(progress) as report:
        report(0, total)
        while begun < total:
            blocks = min(blocks, total - begun)
            try:
                arrival = _run_batch(watched, inputs, outputs, begun, blocks, transfers)
            except Exception as error:
                store_all_but(0)
                if isinstance(error, SingularBlockError):
                    raise SingularBlockError(_shifted(error.indices, begun), error._fault) from None
                if blocks == 1 or not _is_out_of_memory(error):
                    raise
                blocks //= 2
                continue
            under_way.append((begun, begun + blocks, arrival))
            begun += blocks
            # Outside the `try`: an input that is also `out` can't be read again from here on.
            store_all_but(transfers.lag if begun < total else 0)
    for output in outputs:
        output.flush()
    warn_of_no_gradient("map_batches", by_description(watcher.weights))
    return out


def _common_length(inputs: Sequence[Stack], outputs: Sequence[Stack]) -> int:
    total = outputs[0].shape[0]
    for stack in (*inputs, *outputs):
        if stack.shape[0] != total and not (stack.shape[0] == 1 and stack in inputs):
            raise ValueError(
                f"map_batches needs one length, but {stack.name} has shape {stack.shape} "
                f"and out has shape {outputs[0].shape}"
            )
    return total


def _batch_length(stacks: Sequence[Stack], budget: int) -> int:
    if isinstance(budget, bool) or not hasattr(budget, "__float__"):
        raise TypeError(f"budget must be a number of bytes; got {budget!r}")
    shared = sum(stack.block_bytes for stack in stacks if stack.shape[0] == 1)
    each = sum(stack.block_bytes for stack in stacks if stack.shape[0] != 1)
    if not shared + each <= budget < float("inf"):
        raise ValueError(
            f"budget must be finite and hold one block's inputs and results, {shared + each} "
            f"bytes; got {budget}"
        )
    return max(1, int(_BATCH_SHARE * (budget - shared)) // max(each, 1))


def _run_batch(
    function: Callable[..., Any],
    inputs: Sequence[Stack],
    outputs: Sequence[Stack],
    start: int,
    blocks: int,
    transfers: Transfers,
) -> Arrival:
    spans = [(0, 1) if stack.shape[0] == 1 else (start, start + blocks) for stack in inputs]
    returned = function(
        *(transfers.send(s.read(*span)) for s, span in zip(inputs, spans, strict=True))
    )
    results = returned if isinstance(returned, tuple | list) else (returned,)
    if len(results) != len(outputs):
        raise ValueError(
            f"the function returned {len(results)} results, but out has {len(outputs)}"
        )
    for result, output in zip(results, outputs, strict=True):
        if not isinstance(result, Tensor):
            raise TypeError(f"the function must return tensors, not {type(result).__name__}")
        if result.dtype != output.dtype:
            raise TypeError(f"the function returned {result.dtype}, but out has {output.dtype}")
        if result.shape != (blocks, *output.shape[1:]):
            raise ValueError(
                f"the function returned shape {tuple(result.shape)} for a batch of {blocks}, "
                f"but out has shape {output.shape}"
            )
    return transfers.fetch(results)


def _is_out_of_memory(error: BaseException) -> bool:
    # Torch's CPU allocator raises a bare RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error) for words in ("can't allocate memory", "std::bad_alloc"))
    )


def _trim_heap() -> None:
    """Give back freed batches, several of which glibc would keep before it reuses one."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _shifted(indices: list[Any], start: int) -> list[Any]:
    return [i + start if isinstance(i, int) else i and (i[0] + start, *i[1:]) for i in indices]


@contextmanager
def _reporter(progress: bool | Progress) -> Iterator[Progress]:
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda done, total: None
    else:
        import rich.console
        import rich.progress

        with rich.progress.Progress(console=rich.console.Console(stderr=True)) as bar:
            task = bar.add_task("blocks")
            yield lambda done, total: bar.update(task, completed=done, total=total)
