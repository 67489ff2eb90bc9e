"""Graphs as `torch.save` writes them load whole, and no code in a file runs."""

import os
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from hypothesis import given, settings
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, InMemoryDataset

from rgat_bench import InputError, Predictor
from rgat_bench.datasets.pyg_file import read_pyg_file
from rgat_bench.files.arrays import load_tensors
from tests.support import mutations
from tests.users import assert_gives, own_output, plain_graph, sage, typed_graph, typed_sage


def reloaded(value):
    torch.save(value, "graph.pt")
    return read_pyg_file(Path("graph.pt"), "pyg")


def with_edge_index_class(data):
    data.edge_index = EdgeIndex(data.edge_index).sort_by("col")[0].fill_cache_()
    return data


@pytest.mark.parametrize(
    "change",
    [
        T.ToUndirected(),
        lambda data: T.RandomLinkSplit()(data)[0],
        Data.sort,
        lambda data: data.subgraph(torch.arange(100)),
        with_edge_index_class,
    ],
    ids=["ToUndirected", "RandomLinkSplit", "sort", "subgraph", "EdgeIndex"],
)
def test_a_graph_that_was_saved_after_a_transform(change):
    data, module = change(plain_graph()), sage()
    assert reloaded(data).keys() == data.keys()
    expected = own_output(module, data.x, torch.stack(list(data.edge_index)))
    assert_gives(expected, dataset_path="graph.pt", model=module)


@pytest.mark.parametrize(
    "ids",
    [
        np.array(["007", "é", ""]),
        np.array([b"a", b"bc"]),
        np.array(["a", 2, None], object),
        np.array([2**63 + 1, 2], np.uint64),
        np.array([1, 2], ">i4"),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array(["2020-01-01T00:00:00.000000001"], "M8[ns]"),
        np.zeros((0, 3), bool),
        np.float32(0.1),
        np.str_("a"),
    ],
    ids=lambda ids: str(ids.dtype),
)
def test_numpy_arrays_load_exactly(ids):
    found = reloaded(Data(key=ids)).key
    assert (found.dtype, found.shape, found.tolist()) == (ids.dtype, ids.shape, ids.tolist())


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.slow
def test_a_graph_with_types_as_ogb_keeps_it(is_saved):
    module = typed_sage(data := typed_graph())
    counts = {name: data[name].num_nodes for name in sorted(data.node_types)}
    plain = Data(num_nodes_dict=counts, edge_index_dict=data.edge_index_dict, x_dict=data.x_dict)
    plain.y_dict, plain.node_year = {"user": data["user"].y[:, None]}, {"user": data["user"].y}
    torch.save(InMemoryDataset.collate([plain]), "graph.pt")
    graph = {"dataset_path": "graph.pt"} if is_saved else {"dataset": plain}
    assert_gives(own_output(module, data.x_dict, data.edge_index_dict), **graph, model=module)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def _in_an_array(value):
    (array := np.empty(1, object))[0] = value
    return array


@pytest.mark.parametrize("wrap", [lambda trap: trap, lambda trap: [{1: trap}], _in_an_array])
def test_any_other_object_is_refused_by_its_attribute_and_nothing_runs(wrap):
    data = typed_graph()
    data["item"].encoder = wrap(Trap())
    with pytest.raises(InputError, match=r"mkdir in item > encoder.*; delete \w+, or make it"):
        reloaded(data)
    assert not Path("ran").exists()


def test_a_whole_model_is_refused_with_the_cure():
    torch.save(torch.nn.Linear(2, 2), "model.pt")
    with pytest.raises(
        InputError, match=r"linear\.Linear\), so it was not loaded; save a state_dict"
    ):
        load_tensors(Path("model.pt"))


def rewritten(content):
    """Gives graph.pt another pickle."""
    with zipfile.ZipFile("graph.pt") as old, zipfile.ZipFile("other.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, content if name.endswith("data.pkl") else old.read(name))
    return Path("other.pt")


def test_a_file_cannot_change_a_class():
    name = b"torch_geometric.data.data\nData"
    reloaded(plain_graph())
    state = pickle.dumps((None, {"spoilt": 1}), 2)[2:-1]
    with suppress(InputError):
        read_pyg_file(rewritten(b"\x80\x02c" + name + b"\n" + state + b"b."), "pyg")
    assert not hasattr(Data, "spoilt")


def test_any_bytes_in_the_pickle_give_a_value_or_an_input_error():
    data = T.ToUndirected()(plain_graph(nodes=9))
    data.key = np.array(list("abcdefghi"))
    reloaded(data)
    with zipfile.ZipFile("graph.pt") as saved:
        whole = saved.read("graph/data.pkl")
    assert torch.equal(read_pyg_file(rewritten(whole), "pyg").x, data.x)

    @settings(max_examples=60)
    @given(mutations(whole))
    def holds(content):
        try:
            read_pyg_file(rewritten(content), "pyg")
        except InputError as error:
            assert "other.pt" in str(error)  # noqa: PT017

    holds()


def test_a_damaged_sparse_matrix_is_refused():
    data = plain_graph()
    indices = torch.tensor([[0], [10**9]])
    data.x = torch.sparse_coo_tensor(indices, torch.ones(1), (150, 12), check_invariants=False)
    torch.save(data, "graph.pt")
    with pytest.raises(InputError, match=r"damaged sparse matrix|found index 1000000000"):
        Predictor(dataset_path="graph.pt", model=sage())


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_an_array_in_pickles_protocol_5():
    torch.save({"ids": (ids := np.arange(12).reshape(3, 4).T)}, "ids.pt", pickle_protocol=5)
    assert np.array_equal(load_tensors(Path("ids.pt"))["ids"], ids)


def test_a_batch_is_refused_with_the_cure():
    with pytest.raises(InputError, match=r"batch\..*save a state_dict\(\), or a plain Data"):
        reloaded(Batch.from_data_list([plain_graph()]))
