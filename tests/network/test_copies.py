"""A copy does what its matrix would, and only a backend that declares copies is given one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

from rgat_bench import InputError, Predictor
from rgat_bench.network.copies import Copy, as_matrix, linear
from tests.network.test_operations import ReadsEverything
from tests.users import Around, Shuffles, assert_own_answer, awkward_graph, plain_graph, sage


@given(st.integers(0, 99), *3 * [st.integers(1, 6)])
def test_every_operation_on_a_copy_agrees_with_its_matrix(seed, outputs, middle, inputs):
    rng = np.random.default_rng(seed)

    def drawn(*shape):
        return torch.from_numpy(rng.integers(-2, 3, shape)).double()

    def copy_of(count, width):
        return Copy(rng.integers(width, size=count), drawn(count), width)

    first, second, rows = copy_of(outputs, middle), copy_of(middle, inputs), drawn(4, middle)
    a, b, factors = first.matrix(), second.matrix(), drawn(outputs, 1)
    for found in (first @ second, first @ b, a @ second):
        assert_close(as_matrix(found), a @ b)
    assert_close(linear(rows, first), rows @ a.T)
    assert_close((factors * first)[1:].matrix(), (factors * a)[1:])
    assert_close((np.float64(3) * first).matrix(), 3 * a)
    joined = first.joined_with(other := copy_of(outputs, middle))
    has_one_input_each = (((a != 0) | (other.matrix() != 0)).sum(1) <= 1).all()
    assert (joined is not None) == has_one_input_each
    if joined is not None:
        assert_close(joined.matrix(), a + other.matrix())


@pytest.mark.parametrize("backend", ["fused", ReadsEverything])
def test_slices_and_concatenations_give_the_modules_own_answer(backend, checked_kernels):
    predictor = assert_own_answer(Shuffles(), awkward_graph(width=70), backend=backend)
    assert "(70 columns), copied into 65 outputs" in predictor.network


def test_a_backend_that_does_not_declare_copies_gets_only_matrices():
    mine = {"dataset": awkward_graph(width=70), "model": Shuffles(), "device": "cpu"}
    with Predictor(**mine, backend=ReadsEverything) as predictor:
        network = predictor._engine.backend_for().backend.network
    updates = network.updates("node").values()
    assert {type(term.weights) for update in updates for term in update.terms} == {torch.Tensor}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Around(sage(9000), nn.LayerNorm(9000)),
        lambda: Around(pyg.APPNP(2, 0.1), after=nn.Linear(9000, 5)),
    ],
    ids=["a norm of the features", "propagated features"],
)
def test_rows_of_any_width_stay_on_fused_and_never_become_a_matrix(make, checked_kernels):
    module, data = make(), plain_graph(width=9000)
    assert assert_own_answer(module, data).backend == "fused"
    with pytest.raises(InputError, match="copies rows wider than 4,096"):
        Predictor(dataset=data, model=module, backend=ReadsEverything)
