"""Makes small versions of the files and objects that the manual takes its reader to have."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import to_hetero

import rgat_bench
from tests.manual.reading import blocks_of, first_block
from tests.serving.servers import asking
from tests.users import plain_graph, sage, typed_graph

FACTORY = "from tests.users import sage as make"


def make_files(folder, small):
    for size in ("tiny", "full"):
        shutil.copytree(small["dataset_path"] / "tiny", folder / "igbh" / size)
    shutil.copy(small["model_path"], folder / "RGAT.pt")

    graph = plain_graph()
    graph.key = [f"node {number}" for number in range(graph.num_nodes)]
    torch.save(graph, folder / "graph.pt")
    torch.save(sage().state_dict(), folder / "state.pt")
    (folder / "requests.jsonl").write_text(json.dumps(asking(7, 8)))
    (folder / "my_package").mkdir()
    (folder / "my_package/models.py").write_text(FACTORY)
    (folder / "my_models.py").write_text(FACTORY)

    plug_ins = [each.text for each in blocks_of("docs/backends.md") if each.language == "python"]
    (folder / "mine.py").write_text(f"{plug_ins[0]}\nfrom tests.plugins import Plain as Kernel")
    (folder / "system.json").write_text(first_block("docs/submitting.md", "json"))
    for name in ("before", "after", "output"):
        rgat_bench.run(**small, accuracy=name == "output", count=200, output=folder / name)

    users, order = np.arange(90), np.random.default_rng(0).permutation(90)
    arrays = {"features": np.eye(3)[users % 3], "labels": users % 3, "order": order}
    np.savez(folder / "forum.npz", **arrays, posts=np.stack([users, users % 3]))


def link_public_data(shared):
    for name, source in (
        ("ACM.zip", "acm/ACM.zip"),
        ("planetoid", "planetoid"),
        ("cora", "planetoid"),
    ):
        Path(name).symlink_to(shared / "data" / source)


def names_for(page):
    """Returns the objects that the page's Python blocks use without making them."""
    if page == "docs/fixed-shapes.md":
        graph = Data(x=torch.ones(30, 2), edge_index=torch.zeros(2, 50, dtype=torch.long))
        return {"dataset": [graph] * 15, "model": lambda x, edge_index: x}
    data = typed_graph().rename("user", "author")
    module = to_hetero(sage(-1), data.metadata())
    module(data.x_dict, data.edge_index_dict)  # gives its lazy layers their weights
    return {"data": data, "module": module, "ids": [3, 4], "test_ids": [3, 4]}
