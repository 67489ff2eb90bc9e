"""A user's graph, as an object, a saved file or a GraphBolt folder, is read exactly as given."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Data, InMemoryDataset

from rgat_bench import InputError, Predictor, doctor, prepare, run, store, train
from rgat_bench.datasets.opening import open_dataset
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.files.folders import cache_folder
from rgat_bench.graph.stores.shared import SharedDataset
from tests.support import assert_same_dataset, mutations
from tests.users import plain_graph, sage, typed_graph, whole_graph_output, write_graphbolt

GRAPHS = pytest.mark.parametrize("make", [plain_graph, typed_graph])


def opened(self_loops=False, **options):
    dataset = open_dataset(DataSettings.of(options), self_loops=self_loops)
    dataset.verify()
    return dataset


def saved(data):
    torch.save(data, "graph.pt")
    return {"dataset_path": "graph.pt"}


FORMS = pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda data: {"dataset": data}, id="object"),
        pytest.param(saved, id="file"),
        pytest.param(lambda data: {"dataset_path": write_graphbolt(data, "csv")}, id="csv"),
        pytest.param(lambda data: {"dataset_path": write_graphbolt(data, "numpy")}, id="numpy"),
    ],
)


def pairs(edge_index):
    return sorted(map(tuple, np.asarray(edge_index).T.tolist()))


@GRAPHS
@FORMS
def test_every_form_gives_the_graph_as_it_is(make, form):
    data = make()
    dataset, seeds = opened(**form(data)), data.node_stores[0]
    edges = [pairs(adjacency.edge_index()) for adjacency in dataset.graph.adjacency.values()]
    assert edges == [pairs(relation.edge_index) for relation in data.edge_stores]
    rows = [table.rows for table in dataset.features.values()]
    assert_close(rows, [nodes.x for nodes in data.node_stores], rtol=0, atol=0)
    assert dataset.task.labels.tolist() == seeds.y.tolist()
    splits = dataset.task.train_nodes, dataset.task.validation_nodes, dataset.task.query_nodes
    for nodes, mask in zip(
        splits, (seeds.train_mask, seeds.val_mask, seeds.test_mask), strict=True
    ):
        assert nodes.tolist() == mask.nonzero()[:, 0].tolist()


@FORMS
def test_our_own_models_train_on_every_form(form):
    options = {"model_name": "sage", "hidden": 32, "epochs": 40, "fanouts": "1,1", "device": "cpu"}
    trained = train(**form(plain_graph(nodes=900)), **options, output="sage.pt")
    assert trained.test > 0.6  # chance is 0.2


@FORMS
def test_a_shared_store_holds_any_form(form, monkeypatch, tmp_path):
    monkeypatch.setenv("RGAT_BENCH_SHM", str(tmp_path / "shm"))
    data = typed_graph()
    data["shop"].num_nodes = len(data["shop"].pop("x"))
    options = form(data) | {"nodes": "val", "feature_dtype": "bf16"}
    store("publish", "mine", **options)
    assert_same_dataset(SharedDataset("mine"), opened(True, **options))
    assert SharedDataset("mine").form.featureless == {"shop"}
    assert {check.name: check.passed for check in doctor(**options)}["dataset"]


def test_an_object_leaves_nothing_in_the_cache_and_gets_the_self_loops_that_a_file_gets():
    before, data = set(cache_folder().rglob("*")), typed_graph()
    in_memory = opened(True, dataset=data, feature_dtype="int8")
    assert in_memory.graph.adjacency
    assert set(cache_folder().rglob("*")) == before
    folder = write_graphbolt(data, "numpy")
    assert_same_dataset(in_memory, opened(True, dataset_path=folder, feature_dtype="int8"))
    with pytest.raises(InputError, match="needs no preparing"):
        prepare(dataset=data)


def test_the_digest_covers_every_value_and_not_the_form():
    data = plain_graph(nodes=2000)
    digest = opened(dataset=data).digest()
    assert opened(True, **saved(data), feature_dtype="int8").digest() == digest
    data.x[1001, 3] += 1
    changed = opened(dataset=data).digest()
    data.edge_index[0, 1001] ^= 1
    digests = {digest, changed, opened(dataset=data).digest()}
    for _ in range(2):
        data.y = torch.rand(2000)
        digests.add(opened(dataset=data).digest())
    assert len(digests) == 5


def test_the_processed_file_of_a_pyg_dataset_is_read():
    InMemoryDataset.save([typed_graph()], "data.pt")
    assert_same_dataset(opened(dataset_path="data.pt"), opened(dataset=typed_graph()))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_saved_graph_cannot_run_code():
    data = plain_graph()
    data.note = Trap()
    with pytest.raises(InputError, match=r"graph.pt holds something other than.*mkdir"):
        opened(**saved(data))
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("all", range(150)),
        ("train", range(0, 150, 3)),
        ([7, 2, 7], [7, 2, 7]),
        (range(4, 6), [4, 5]),
        (torch.tensor([9, 1], dtype=torch.int32), [9, 1]),
        (torch.arange(150) > 147, [148, 149]),
        ("mask.npy", [0]),
        (Path("ids.pt"), [3, 4]),
    ],
)
def test_the_samples_may_be_given_in_any_usual_way(nodes, expected):
    np.save("mask.npy", np.arange(150) == 0)
    torch.save(torch.tensor([3, 4]), "ids.pt")
    assert opened(dataset=plain_graph(), nodes=nodes).task.query_nodes.tolist() == list(expected)


def test_without_labels_or_masks_the_only_type_is_served_whole():
    data = plain_graph()
    dataset = opened(dataset=Data(data.x, data.edge_index))
    assert len(dataset.task.query_nodes) == 150
    with pytest.raises(InputError, match="scoring needs labels, and the graph has none"):
        dataset.task.require_labels(dataset.task.query_nodes, "scoring")


def test_labels_may_be_a_column_of_floats_with_gaps():
    data = plain_graph()
    whole, data.y = data.y, data.y[:, None].float().masked_fill(data.train_mask[:, None], torch.nan)
    dataset = opened(dataset=data)
    assert (
        dataset.task.labels_of(dataset.task.query_nodes).tolist() == whole[data.test_mask].tolist()
    )
    with pytest.raises(InputError, match="50 of its 50 nodes have none, such as node 0"):
        dataset.task.require_labels(dataset.task.train_nodes, "training")
    data.y = torch.rand(150)
    with pytest.raises(InputError, match="values that are not classes"):
        opened(dataset=data).task.require_labels(dataset.task.query_nodes, "scoring")


def read_all(**options):
    return (dataset := opened(**options)).task.query_nodes, dataset.attributes


def _set(key, **values):
    return lambda data: data[key].update(values)


TO_USER = "item", "to", "user"


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (_set(TO_USER, edge_index=torch.tensor([[70], [0]])), {}, "item 70, outside 0 to 69"),
        (_set(TO_USER, edge_index=torch.tensor([[0], [-1]])), {}, "user -1, outside"),
        (_set(TO_USER, edge_index=torch.zeros(2, 3)), {}, "edge_index of integers"),
        (_set(TO_USER, edge_weight=torch.ones(242)), {}, "243 edges, and its edge_weight is not"),
        (_set("item", x=torch.ones(70, 2, 2)), {}, "one row for each item"),
        (
            _set("item", y=torch.ones(70)),
            {},
            "labels on 2 of its node types.*--node-type: user, item",
        ),
        (_set("user", test_mask=torch.ones(120, 10).bool()), {}, "holds 10 masks"),
        (_set("user"), {"node_type": "author"}, "no node type 'author', only user, item, shop"),
        (_set("user"), {"nodes": [120]}, "--nodes has user 120, outside 0 to 119"),
        (_set("user"), {"nodes": [0.5]}, "must be a list of node ids"),
        (_set("user"), {"nodes": [0, 1] * 60}, "may be a mask or ids"),
        (_set("user", test_idx=torch.arange(120) % 2), {}, "may be a mask or ids"),
        (_set("user"), {"nodes": []}, "has no samples"),
        (_set("user"), {"nodes": "tset"}, "give train, val, test, all"),
        (_set("user"), {"num_classes": 19}, "does not apply to a graph given as an object"),
    ],
)
def test_a_faulty_graph_is_refused_with_the_cause(spoil, options, message):
    spoil(data := typed_graph())
    with pytest.raises(InputError, match=message):
        read_all(dataset=data, **options)


def test_igbh_keeps_its_own_samples(igbh):
    with pytest.raises(InputError, match="--nodes does not apply to IGBH"):
        opened(dataset_path=igbh, nodes="all")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.rstrip(),
        lambda text: b"\n" + text + b"\n \n",
    ],
)
def test_graphbolt_text_files_may_be_saved_by_any_editor(resave):
    folder = write_graphbolt(typed_graph(), "csv")
    for file in [folder / "metadata.yaml", *folder.glob("*.csv")]:
        file.write_bytes(resave(file.read_bytes()))
    assert_same_dataset(opened(dataset_path=folder), opened(dataset=typed_graph()))


def _edit(change):
    def spoil(folder):
        metadata = yaml.safe_load((file := folder / "metadata.yaml").read_text())
        change(metadata)
        file.write_text(yaml.safe_dump(metadata))

    return spoil


def _edges(text):
    return lambda folder: (folder / "edges-0.csv").write_text(text)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_edges("5,dst\n0,1\n"), "edges-0.csv is not lines of `source,target`"),
        (_edges("a,b,weight\n0,1,2\n"), "its header has 3 columns, so it must name one source"),
        (_edges("src,from,dst\n0,1,2\n"), "its header has 3 columns"),
        (_edges("note,src,dst\na,0,1\nb,3,4,5\n"), "requires 3 columns but 4 were found"),
        (_edges(""), "edges-0.csv is empty"),
        (_edges("\n,\n"), "edges-0.csv is empty"),
        (_edges("0,1,2\n"), "a line has 3 columns"),
        (_edges("0,120\n"), "edges-0.csv has user 120, outside 0 to 119"),
        (lambda folder: (folder / "x-item.npy").unlink(), "cannot read .*x-item.npy"),
        (lambda folder: np.save(folder / "x-item.npy", np.ones((69, 4))), r"not \(70, features\)"),
        (lambda folder: (folder / "metadata.yaml").write_text("a: [b"), "is not YAML"),
        (_edit(lambda m: m["graph"]["nodes"][1].pop("num")), "graph.nodes.1.num: Field required"),
        (_edit(lambda m: m["graph"]["nodes"].pop()), "uses the node type shop, and does not list"),
        (_edit(lambda m: m["graph"]["edges"][0].update(type="a:b")), "source:name:target"),
        (_edit(lambda m: m["feature_data"][0].update(domain="edge")), "the edge type user"),
        (_edit(lambda m: m["tasks"].append(m["tasks"][0])), "2 tasks on user.*--task: classify"),
        (
            _edit(lambda m: m.update(features_data=m.pop("feature_data"))),
            "did you mean feature_data",
        ),
        (_edit(lambda m: m["graph"]["nodes"][0].update(count=3)), "the key count is unknown"),
        (_edit(lambda m: m["tasks"][0].update(eval=m["tasks"][0].pop("test_set"))), "key eval"),
        (
            _edit(lambda m: m["tasks"][0]["test_set"][0]["data"][0].update(name="seed")),
            "no `seeds`",
        ),
        (_edit(lambda m: m["tasks"][0]["test_set"][0].update(type="users")), "node type users"),
        (_edit(lambda m: m.update(graph_topology=m.pop("graph"))), "DGL has preprocessed"),
    ],
)
def test_a_faulty_graphbolt_folder_is_refused_with_the_cause(spoil, message):
    spoil(folder := write_graphbolt(typed_graph(), "csv"))
    with pytest.raises(InputError, match=message):
        read_all(dataset_path=folder)


def test_a_csv_file_with_only_a_header_has_no_edges():
    _edges("source,target\n")(folder := write_graphbolt(typed_graph(), "csv"))
    assert not len(next(iter(opened(dataset_path=folder).graph.adjacency.values())).sources)


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{u}\t{v}"),
        ("", "{u};{v}"),
        ("", "{u} {v}"),
        ("", "{u},{v},"),
        ("", "{u}, {v}\n,\n"),
        ("", "{u},\t{v}"),
        ("", "{u},{v}\t"),
        ("", "{u:4} {v:4}"),
        ("# dst src", "{v} {u}"),
        ("reply_to,author", "{u},{v}"),
        ("page,referred_from", "{u},{v}"),
        ("cited_to,cited_from", "{v},{u}"),
        (":END_ID,:START_ID", "{v},{u}"),
        ("end,src,start,dst", "9,{u},3,{v}"),
        ("Source;Target", "{u};{v}\r\n;"),
        ("dst,src", "{v},{u}"),
        ("user_id,item_id", "{v},{u}"),
        ("userId\titemId\trating", "{v}\t{u}\t4,5"),
        ("weight,to,note,from", '0.5,{v},"a, ""b""\nc",{u}'),
        ("source_type,source_id,target_type,target_id", "item,{u},user,{v}"),
        (",dst_user,total,src_item", "7,{v},3,{u}"),
    ],
)
def test_a_csv_file_as_people_save_it_gives_the_same_edges(header, line):
    folder = write_graphbolt(data := typed_graph(), "csv")
    lines = (line.format(u=u, v=v) for u, v in data["item", "to", "user"].edge_index.T.tolist())
    (folder / "edges-1.csv").write_text("\n".join([header, *lines]), "utf-8-sig")
    assert_same_dataset(opened(dataset_path=folder), opened(dataset=data))


@pytest.mark.parametrize("header", ["src,dst", '"Source ID","Target ID"', ",0,1", ",src,dst"])
def test_a_header_from_pandas_is_skipped(header):
    lines = (file := write_graphbolt(plain_graph(), "csv") / "edges-0.csv").read_text().split()
    lines = [f"{n},{line}" for n, line in enumerate(lines)] if header[0] == "," else lines
    file.write_text("\n".join([header, *lines]))
    assert_same_dataset(opened(dataset_path=file.parent), opened(dataset=plain_graph()))


def test_a_header_that_could_be_an_edge_is_named_and_read_as_graphbolt_reads_it(caplog):
    _edges("0,1\n5,6\n")(folder := write_graphbolt(plain_graph(), "csv"))
    (edges,) = opened(dataset_path=folder).graph.adjacency.values()
    assert edges.edge_index().tolist() == [[0, 5], [1, 6]]
    assert "edges-0.csv starts with 0,1" in caplog.text


def test_seeds_may_be_a_column():
    folder = write_graphbolt(plain_graph(), "numpy")
    for name in ("train", "validation", "test"):
        np.save(folder / f"{name}.npy", np.load(folder / f"{name}.npy")[:, None])
    assert_same_dataset(opened(dataset_path=folder), opened(dataset=plain_graph()))


def _with_features(folder, **arrays):
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)
    listed = [{"domain": "node", "name": n, "format": "numpy", "path": f"{n}.npy"} for n in arrays]
    _edit(lambda metadata: metadata.update(feature_data=listed))(folder)
    return folder


def test_a_task_is_chosen_by_the_models_outputs_or_by_name():
    def add_parity(metadata):
        test = copy.deepcopy(metadata["tasks"][0]["test_set"])
        test[0]["data"][1]["path"] = "parity.npy"
        metadata["tasks"].insert(0, {"name": "parity", "about": "a note", "test_set": test})

    data, module = plain_graph(), sage()
    _edit(add_parity)(folder := write_graphbolt(data, "numpy"))
    np.save(folder / "parity.npy", parity := data.y[data.test_mask] % 2)
    right = (whole_graph_output(module, data).argmax(1) == data.y)[data.test_mask].sum()
    assert run(folder, model=module, accuracy=True, device="cpu").accuracy_results.good == right
    named = opened(dataset_path=folder, task="parity")
    assert named.task.labels_of(named.task.query_nodes).tolist() == parity.tolist()
    with pytest.raises(InputError, match="no task party on node; it has parity, classify"):
        opened(dataset_path=folder, task="party")


def test_features_are_chosen_by_the_models_width_or_by_name():
    def logits(**options):
        with Predictor(folder, model=module, device="cpu", **options) as predictor:
            return predictor.predict(range(150))

    data, module = plain_graph(), sage()
    expected, folder = whole_graph_output(module, data), write_graphbolt(data, "numpy")
    _with_features(folder, year=np.ones((150, 1)), text=data.x)
    assert_close(logits(), expected)
    _with_features(folder, image=-data.x, text=data.x)
    assert_close(logits(node_features="text"), expected)
    with pytest.raises(InputError, match=r"image, text; choose .* `node_features`"):
        logits()


def test_a_sole_feature_that_holds_the_labels_is_no_input():
    folder = _with_features(write_graphbolt(data := plain_graph(), "numpy"), label=data.y)
    assert opened(dataset_path=folder).form.featureless == {"node"}
    assert not opened(dataset_path=folder, node_features="label").form.featureless


@pytest.mark.parametrize("slices", [None, {"x": torch.tensor([0, 150])}])
def test_a_processed_file_as_ogb_writes_it(slices):
    assert_same_dataset(opened(**saved((plain_graph(), slices))), opened(dataset=plain_graph()))
    with pytest.raises(InputError, match="not PyG's Data"):
        opened(**saved(InMemoryDataset.collate([plain_graph(), plain_graph()])))


@pytest.mark.parametrize("make", [plain_graph, typed_graph])
def test_a_processed_file_as_pyg_2_4_writes_it(make):
    assert_same_dataset(opened(**saved((make().to_dict(), None))), opened(dataset=make()))


def test_a_csv_file_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr("rgat_bench.files.tables._MAX_LINES", 7)
    folder = write_graphbolt(plain_graph(), "csv")
    dataset = opened(dataset_path=folder / "metadata.yaml")
    (source,) = dataset.edge_sources().values()
    assert max(len(sources) for sources, _ in source.pieces(10**6)) == 7
    assert_same_dataset(dataset, opened(dataset=plain_graph()))


def test_any_metadata_gives_a_graph_or_a_message():
    file = write_graphbolt(typed_graph(), "numpy") / "metadata.yaml"
    whole = file.read_bytes()

    @given(st.data())
    def check(data):
        file.write_bytes(data.draw(mutations(whole)))
        try:
            dataset = open_dataset(DataSettings.of({"dataset_path": file}))
            assert dataset.task.node_type in dataset.schema.widths
        except InputError as error:
            assert str(error)  # noqa: PT017

    check()


@pytest.mark.dgl
@pytest.mark.parametrize(  # DGL 2.3 cannot read a typed graph's CSV files under pandas 3
    ("make", "edge_format"), [(plain_graph, "csv"), (plain_graph, "numpy"), (typed_graph, "numpy")]
)
def test_dgl_reads_a_graphbolt_folder_as_we_do(make, edge_format):
    from dgl import graphbolt

    ours = opened(dataset_path=(folder := write_graphbolt(make(), edge_format)))
    theirs, is_typed = graphbolt.OnDiskDataset(str(folder)).load(), make is typed_graph
    graph = theirs.graph
    targets = np.repeat(np.arange(graph.total_num_nodes), np.diff(graph.csc_indptr))
    edges = np.stack([graph.indices, targets])
    for relation, adjacency in ours.graph.adjacency.items():
        own = edges
        if is_typed:
            firsts = [[graph.node_type_offset[graph.node_type_to_id[end]]] for end in relation[::2]]
            own = (
                edges[:, graph.type_per_edge == graph.edge_type_to_id[":".join(relation)]] - firsts
            )
        assert pairs(adjacency.edge_index()) == pairs(own)
    for name, table in ours.features.items():
        assert_close(table.rows, theirs.feature.read("node", name if is_typed else None, "feat"))
    test_set = theirs.tasks[0].test_set
    seeds, labels = test_set[:]["user"] if is_typed else test_set[:]
    assert ours.task.query_nodes.tolist() == seeds.tolist()
    assert ours.task.labels_of(ours.task.query_nodes).tolist() == labels.tolist()
