"""The API within a program that `petsctorch memory` did not start."""

import json

import numpy as np
import pytest
import torch
from petsc4py import PETSc
from support.build import SCALAR_BYTES

import petsctorch as pt

MIB = 2**20


def growth(before, after, rank, owner):
    sizes = (r.data["ranks"][rank]["last"]["owners"][owner]["bytes"] for r in (after, before))
    return (next(sizes) - next(sizes)) / MIB


def test_every_rank_gets_every_ranks_owners(comm, shared_path):
    before = pt.memory_snapshot()
    with pt.memory_phase("filling"):
        array = np.ones((comm.rank + 1) * MIB)
        tensor = torch.ones(MIB)
        views = [torch.from_numpy(array), tensor[5:], tensor.numpy()]
        vec = PETSc.Vec().createMPI((2 * MIB, None))
        after = pt.memory_snapshot(comm)
    del views
    vec.destroy()

    assert comm.bcast(after.data["ranks"]) == after.data["ranks"]
    for rank in range(comm.size):
        assert growth(before, after, rank, "numpy") == pytest.approx(8 * (rank + 1), abs=0.1)
        assert growth(before, after, rank, "torch") == pytest.approx(4, abs=0.1)
        assert growth(before, after, rank, "vecs") == pytest.approx(2 * SCALAR_BYTES, abs=0.1)
    own = after.data["ranks"][comm.rank]
    assert own["last_phase"] == "filling"
    assert own["last"]["owners"]["vecs"]["basis"] == "estimated"
    assert own["last"]["owners"]["imports"] == {"bytes": None, "basis": "missing"}
    if comm.rank == 0:
        after.save_json(shared_path / "now.json")
        after.save_html(shared_path / "now.html")
        assert json.loads((shared_path / "now.json").read_text())["ranks"][0]["rss"] == own["rss"]
        assert "filling" in (shared_path / "now.html").read_text() and "filling" in str(after)


def test_a_phase_that_raises_is_closed_and_marked(comm):
    with pytest.raises(KeyError), pt.memory_phase("failing"):
        raise KeyError
    with pt.memory_phase("next"):
        pass
    phases = pt.memory_snapshot().data["ranks"][comm.rank]["phases"]
    assert [(p["name"], p["finished"]) for p in phases[-2:]] == [("failing", False), ("next", True)]
