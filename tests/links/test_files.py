"""`predict` scores the pairs of a file as people save it, and writes recommendations."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import rgat_bench
from rgat_bench import InputError
from rgat_bench.cli.main import main
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.datasets.pyg import PygObject
from rgat_bench.datasets.selection import Selection
from rgat_bench.graph.prepared_dataset import Preparation
from rgat_bench.graph.topology import Relation
from rgat_bench.serving.pair_files import pairs_in
from tests.links.models import (
    ITEMS,
    RATES,
    USERS,
    Recommender,
    allowed_scores,
    assert_close,
    own_scores,
    shop,
)

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def named_shop():
    data = shop()
    data["user"].key = ["ann", "007", "item 1", " padded", *(f"u{n}" for n in range(4, USERS))]
    data["item"].key = ["=tea", 'a,"b"', "user 2", "7", *(f"i{n}" for n in range(4, ITEMS))]
    return data


def read(file, id_attribute="key"):
    dataset = PygObject(named_shop(), "the graph", Preparation(), Selection("user"))
    own_ids = OwnIds(dataset, id_attribute and {"": id_attribute}, dataset.node_counts)
    pieces = pairs_in(Path(file), Relation(*RATES), own_ids, 2, reads_times=False)
    return np.vstack([piece[0] for piece in pieces]).T.tolist()


@pytest.mark.parametrize(
    "text",
    [
        'source,target\nitem 1,user 2\n007,"a,""b"""\nann,=tea\n padded,7\n',
        'item 1,user 2\n007,"a,""b"""\nann,=tea\n padded,7',
        (
            '\ufeffitem_id;note;user_id\r\nuser 2;x;item 1\r\n\r\n"a,""b""";;007\r\n'
            "=tea ;y; ann\r\n7;; padded\r\n;;\r\n"
        ),
        ',user,item\n0,item 1,user 2\n1,007,"a,""b"""\n2,ann,=tea\n3, padded,7\n',
        'who\twhat\nitem 1\tuser 2\n007\t"a,""b"""\nann\t=tea\n padded\t7\n',
    ],
    ids=["clean", "no header", "a spreadsheet's", "pandas'", "other names"],
)
def test_a_csv_gives_the_same_pairs_however_it_was_saved(text):
    Path("pairs.csv").write_bytes(text.encode())
    assert read("pairs.csv") == [[2, 1, 0, 3], [2, 1, 0, 3]]


def test_numpy_and_parquet_files_are_read_in_either_order():
    pairs = np.array([[1, 2, 3], [4, 5, 6]])
    for array in (pairs, pairs.T, pairs.astype(str)):
        np.save("pairs.npy", array)
        assert read("pairs.npy", None) == pairs.tolist()
    items = pyarrow.array(["i4", "i5", "i6"]).dictionary_encode()
    table = {"rating": [1.0] * 3, "item_id": items, "user_id": ["007", "item 1", " padded"]}
    parquet.write_table(pyarrow.table(table), "pairs.parquet")
    assert read("pairs.parquet") == pairs.tolist()


def test_a_bad_id_is_named_with_its_row():
    Path("pairs.csv").write_text("user,item\nann,i4\nann,i5\n7,i4\n")
    with pytest.raises(InputError, match="row 3: there is no user with the id '7'"):
        read("pairs.csv")
    Path("pairs.csv").write_text(f"1,2\n3,4\n5,6\n7,{ITEMS}\n")
    with pytest.raises(InputError, match=f"row 4: there is no item {ITEMS}"):
        read("pairs.csv", None)
    for users, cause in [([1, 2, None], "row 3: its 'u' is missing"), ([1.0] * 3, "not float64")]:
        parquet.write_table(pyarrow.table({"u": users, "v": [1, 2, 3]}), "pairs.parquet")
        with pytest.raises(InputError, match=cause):
            read("pairs.parquet", None)


def test_the_command_scores_a_file_and_keeps_the_old_output_after_an_error(capsys):
    data, model = named_shop(), Recommender()
    torch.save(data, "graph.pt")
    torch.save(model.state_dict(), "state.pt")
    Path("pairs.csv").write_text("user,item\nann,=tea\n007,7\nann,=tea\n")
    command = "predict --dataset-path graph.pt --model-name tests.links.models:Recommender "
    command += "--model-path state.pt --device cpu --id-attribute key --pairs pairs.csv --output"
    assert main([*command.split(), "scores.csv"]) == 0
    header, *rows = csv.reader((written := Path("scores.csv").read_text()).splitlines())
    assert header == ["source", "target", "score"]
    assert [row[:2] for row in rows] == [["ann", "'=tea"], ["007", "7"], ["ann", "'=tea"]]
    expected = own_scores(model, data, torch.tensor([[0, 1, 0], [0, 3, 0]]))
    assert_close(torch.tensor([float(row[2]) for row in rows]), expected)
    assert main([*command.split(), "pairs.csv"]) == 2
    Path("pairs.csv").write_text("user,item\nann,coffee\n")
    assert main([*command.split(), "scores.csv"]) == 2
    assert "'coffee'" in capsys.readouterr().err
    assert Path("scores.csv").read_text() == written


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_recommendations_have_a_row_for_each_source_and_filled_rank(workers):
    data, model = named_shop(), Recommender()
    items = [int(data[RATES].edge_index[1][data[RATES].edge_index[0] == 1][0]), 20, 21]
    mine = {"dataset": data, "model": model, "device": "cpu", "workers": workers}
    candidates = [data["item"].key[item] for item in items]
    rgat_bench.predict(
        **mine,
        recommend=5,
        nodes=["007", "ann"],
        candidates=candidates,
        id_attribute="key",
        output="best.parquet",
    )
    allowed = allowed_scores(model, data, torch.tensor(items))
    expected = [
        (data["user"].key[user], rank, data["item"].key[item], pytest.approx(score, abs=1e-4))
        for user in (1, 0)
        for rank, (score, item) in enumerate(
            zip(*(e.tolist() for e in allowed[user].topk(5)), strict=True), 1
        )
        if score > -torch.inf
    ]
    table = parquet.read_table("best.parquet")
    assert table.column_names == ["source", "rank", "target", "score"]
    assert [tuple(row.values()) for row in table.to_pylist()] == expected
    assert len(expected) < 6
    scores = np.load(rgat_bench.predict(**mine, output="own.npy"))
    assert_close(torch.from_numpy(scores), own_scores(model, data, data[RATES].edge_label_index))
