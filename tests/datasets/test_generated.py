from pathlib import Path

import numpy as np
import pytest

from rgat_bench import IGBH, InputError, generate

TINY = {"scale": 0.01, "features": 4}


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.npy")}


def test_the_benchmark_preset_has_its_stated_counts():
    folder = generate(output="graph", features=1)
    dataset = IGBH("graph")
    assert list(dataset.graph.node_counts.values()) == [100000, 357041, 8738, 84220, 8101, 398]
    assert (len(dataset.query_nodes), dataset.generated) == (5_000, True)
    assert not set(dataset.query_nodes) & set(dataset.train_nodes)
    edges = {f.parent.name.split("__")[1]: np.load(f) for f in folder.glob("*/edge_index.npy")}
    assert {name: len(pairs) for name, pairs in edges.items()} == {
        "cites": 1_480_000,
        "written_by": 471_443,
        "affiliated_to": 325_410,
        "topic": 718_445,
        "published": 80_000,
        "venue": 5_000,
    }
    assert len(set(edges["published"][:, 0])) == 80_000
    weights = 1 / (np.arange(84_220) + 10)
    busiest = np.bincount(edges["topic"][:, 1]).max()
    assert busiest == pytest.approx(718_445 * weights[0] / weights.sum(), rel=0.05)


def test_the_seed_decides_the_graph():
    first, again, other = (
        contents(generate(output=name, seed=seed, **TINY))
        for name, seed in [("first", 1), ("again", 1), ("other", 2)]
    )
    assert first == again != other


def test_an_existing_dataset_is_never_overwritten():
    folder = generate(output="graph", **TINY)
    before = contents(folder)
    with pytest.raises(InputError, match="already exists"):
        generate(output="graph", seed=1, **TINY)
    assert contents(folder) == before


def test_a_graph_too_large_for_the_disk_says_how_large():
    with pytest.raises(InputError, match=r"needs [\d,.]+ PB"):
        generate(output="graph", scale=5_000, features=10**6)
    assert not list(Path("graph").rglob("*.npy"))
