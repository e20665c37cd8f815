"""Carry the kernels that whole solves emit to a machine that has a GPU, but no PETSc.

The file is NumPy's .npz. It has each kernel's program, and the arrays of its first call.
"""

import json
from unittest import mock

import numpy as np
import torch

from petsctorch.codegen.boxwise import stepwise
from petsctorch.codegen.program import Program, Step
from petsctorch.codegen.streams import Box, Group, Plan, Stream
from petsctorch.runtime.atomic import replacing

_VERSION = 1


def record(path, solves):
    """Run those solves on the host, and return how many kernels they have."""
    from petsctorch.codegen.triton import boxwise
    from support.gpu.placed_vecs import following_vecs

    runner, seen, arrays, listed = boxwise.runner, set(), {}, {}

    def note(program, plan, box, arguments):
        keys, given = {}, []
        for each in arguments:
            if isinstance(each, torch.Tensor):
                storage = each.untyped_storage()
                key = keys.setdefault(storage.data_ptr(), f"array{len(arrays)}")
                arrays[key] = each.new_empty(0).set_(storage).numpy().copy()
                each = [key, each.storage_offset()]
            given.append(each)
        parts = vars(program) | {"constants": program.constants.tolist()}
        own = {k: parts[k] for k in ("steps", "inputs", "outputs", "may_fuse", "constants")}
        return own, plan, box, given

    def recording(program, plan, box, constants):
        run = runner(program, plan, box, constants)

        def noted(arguments, flags):
            if (program, plan) not in seen:
                seen.add((program, plan))
                kernels.append(device.do(lambda: note(program, plan, box, arguments)))
            return run(arguments, flags)

        return noted

    for name, solve in solves.items():
        listed[name] = kernels = []
        patch = mock.patch.object(boxwise, "runner", recording)
        with patch, following_vecs(with_twins=True) as device:
            solve("cuda")
    index = {"version": _VERSION, "solves": {name: own for name, own in listed.items() if own}}
    with replacing(path) as partial, open(partial, "wb") as file:
        np.savez_compressed(file, index=json.dumps(index), **arrays)
    return len(seen)


def solves_in(path):
    """Return the kernels of each solve, or raise ValueError."""
    try:
        with np.load(path) as file:
            index = json.loads(str(file["index"]))
        if index["version"] == _VERSION:
            return index["solves"]
    except (ValueError, KeyError, TypeError, EOFError):
        pass
    raise ValueError(f"{path} was not written by this checkout's gpu-check --record")


def _frozen(value):
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _rebuilt(own, plan, box):
    program = object.__new__(Program)
    vars(program).update(own, steps=[Step(*_frozen(step)) for step in own["steps"]])
    program.constants = torch.tensor(own["constants"], dtype=torch.float64)
    *first, groups, reads, writes = _frozen(plan)
    parts = (Group, groups), (Stream, reads), (Stream, writes)
    plan = Plan(*first, *(tuple(kind(*each) for each in some) for kind, some in parts))
    return program, plan, Box(*_frozen(box))


def replay(t, path, name):
    """Check each kernel of a recorded solve against plain torch on the host."""
    from petsctorch.codegen.triton.boxwise import runner

    with np.load(path) as file:
        for number, (*parts, given) in enumerate(solves_in(path)[name]):
            program, plan, box = _rebuilt(*parts)
            keys, outcomes = sorted({each[0] for each in given if isinstance(each, list)}), []
            for bound, device in ((stepwise, "cpu"), (runner, t.device)):
                arrays = {key: torch.from_numpy(file[key]).to(device) for key in keys}
                arguments = [arrays[a[0]][a[1] :] if isinstance(a, list) else a for a in given]
                constants = program.constants.to(device, getattr(torch, plan.dtype))
                is_flagged = bound(program, plan, box, constants)(arguments, None)
                outcomes.append((is_flagged, [arrays[key].cpu().numpy() for key in keys]))
            (flag, expected), (found_flag, found) = outcomes
            if t.compares:
                assert flag == found_flag, f"kernel {number} flags other points"
                for key, ours, theirs in zip(keys, found, expected, strict=True):
                    written = theirs[np.isfinite(theirs) & (theirs != file[key])]
                    is_wide = theirs.dtype == plan.dtype == np.float64
                    most = (1e-10 if is_wide else 1e-5) * abs(written).max(initial=1)
                    np.testing.assert_allclose(ours, theirs, 0, most, err_msg=f"kernel {number}")
