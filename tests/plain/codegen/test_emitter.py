"""Compiled programs against eager torch."""

import math
import time

import pytest
import torch
from support.expressions import (
    BINARY,
    UNARY,
    assert_agree,
    eager_derivatives,
    program_of,
    random_function,
)
from support.launch import python

from petsctorch.codegen import notice
from petsctorch.codegen.cellwise import Cellwise
from petsctorch.codegen.graph import FUNCTIONS, OPERATIONS, Graph
from petsctorch.codegen.program import FLAG, Program


def compiled(program, cells, **inputs):
    """Run with guard rows round each output."""
    like = torch.empty(0, dtype=torch.float64)
    guarded = {name: like.new_full((cells + 2, n), 7) for name, n in program.outputs.items()}
    outputs = {name: tensor[1:-1] for name, tensor in guarded.items()}
    Cellwise(program)(cells, inputs | outputs)
    assert all((tensor[[0, -1]] == 7).all() for tensor in guarded.values())
    return outputs


def check_random_function(seed, species, cells, operations=None):
    generator = torch.Generator().manual_seed(seed)
    y, weights = torch.randn(2, cells, species, dtype=torch.float64, generator=generator)
    function = random_function(seed, species, operations)
    program = program_of(function, y, finite=seed % 2)
    found = compiled(program, cells, y=y, weights=weights)
    assert_agree(found, eager_derivatives(function, y, weights))
    return program


@pytest.mark.parametrize("seed", range(24))
def test_random_expressions_have_torchs_values_and_derivatives(seed):
    check_random_function(seed, species=1 + seed % 6, cells=1 + 3 * seed)


def test_a_long_program_with_every_operation():
    program = check_random_function(1, 17, 29, 2 * (UNARY + BINARY))
    assert {step.operation for step in program.steps} >= set(OPERATIONS)
    assert len(program.steps) > 1500


@pytest.mark.parametrize("cpu", ["generic", "haswell"])
def test_narrower_vectors_give_the_same_integration(cpu):
    if cpu == "haswell" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    code = """if True:
        import torch, petsctorch as pt
        from petsctorch.codegen.cpu.processor import VECTOR_BYTES
        y = torch.linspace(0.5, 2, 23, dtype=torch.float64)[:, None]
        found = pt.integrate_cells(lambda y: -y * y.log(), y, 1.0, rtol=1e-9)
        print(VECTOR_BYTES, float((found - y ** torch.e ** -1).abs().max()) < 1e-8)
        """
    features = "+avx,+avx2,+fma" if cpu == "haswell" else ""
    env = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    printed = python(code, env=env, forked=True).stdout
    assert printed.split() == ["32" if features else "16", "True"]


def test_functions_are_within_a_few_roundings_everywhere():
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(4, 20_000, dtype=torch.float64, generator=generator)
    special = [0.0, 1.0, math.inf, math.nan, 5e-324, 1e-310, 1.7e308, 709.78, 709.79, 745.1, 745.2]
    parts = 10 ** (600 * uniform[0] - 300), 760 * uniform[1], 3 * uniform[2], 1 + 1e-9 * uniform[3]
    x = torch.cat([*parts, uniform.new_tensor(special)])
    x = torch.cat([x, -x])[:, None]
    graph, names = Graph(), ["exp", "expm1", "tanh", "log", "log1p", "sqrt", "floor", "abs"]
    assert set(names) <= set(FUNCTIONS)
    node = graph.input()
    program = Program(graph, {"x": [node]}, {name: [graph.apply(name, node)] for name in names})
    for name, found in compiled(program, len(x), x=x).items():
        expected = getattr(torch, name)(x)
        torch.testing.assert_close(found, expected, rtol=7e-16, atol=1e-323, equal_nan=True)


@pytest.mark.parametrize("cells", [1, 8, 21])
def test_shared_inputs_numbers_flags_and_an_output_in_place(cells):
    graph = Graph()
    a, b, k, t = (graph.input() for _ in range(4))
    wave = graph.multiply(k, graph.apply("sin", t))
    outputs = {"out": [graph.multiply(b, wave), a], FLAG: [graph.apply("gt", a, t)]}
    y = torch.arange(2.0 * cells, dtype=torch.float64).view(cells, 2)
    run = Cellwise(Program(graph, {"y": [a, b], "k": [k], "t": [t]}, outputs))
    for t, flagged in ((2 * cells - 2.5, True), (2 * cells - 1.5, False)):
        own = y.clone()
        assert run(cells, {"y": own, "k": y.new_tensor([3]), "t": t, "out": own}) == flagged
        torch.testing.assert_close(own, torch.stack([y[:, 1] * 3 * math.sin(t), y[:, 0]], 1))


def test_a_long_compilation_says_so_and_a_short_one_does_not(monkeypatch, capsys):
    with notice.compiling("a quick one"):
        pass
    monkeypatch.setattr(notice, "_PATIENCE_SECONDS", 0.01)
    said = ""
    with notice.compiling("a slow one"):
        while not said:
            time.sleep(0.01)
            said = capsys.readouterr().err
    assert said == "petsctorch: compiling a slow one\n"
