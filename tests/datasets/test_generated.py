from pathlib import Path

import numpy as np
import pytest
import torch

from rgat_bench import IGBH, InputError, generate, run
from rgat_bench.datasets.generated import writer

TINY = {"scale": 0.01, "features": 4}


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.npy")}


@pytest.mark.slow
def test_the_benchmark_preset_has_its_stated_counts():
    folder = generate(output="graph", features=1)
    dataset = IGBH("graph")
    assert list(dataset.graph.node_counts.values()) == [100000, 357041, 8738, 84220, 8101, 398]
    assert (len(dataset.task.query_nodes), dataset.generated) == (5_000, True)
    assert not set(dataset.task.query_nodes) & set(dataset.task.train_nodes)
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


def test_the_full_shape_has_igbh_fulls_degrees():
    folder = generate(output="graph", shape="full", papers=100_000, features=1)
    dataset = IGBH("graph")
    assert list(dataset.graph.node_counts.values()) == [100000, 102920, 26918, 712960, 49052, 4547]
    assert len({*dataset.task.query_nodes, *dataset.task.train_nodes}) == 5_000 + 60_000
    edges = {f.parent.name.split("__")[1]: np.load(f) for f in folder.glob("*/edge_index.npy")}
    assert {name: len(pairs) for name, pairs in edges.items()} == {
        "cites": 1_384_000,
        "written_by": 266_100,
        "affiliated_to": 18_000,
        "topic": 389_900,
        "published": 40_000,
        "venue": 2_000,
    }
    assert len(set(edges["published"][:, 0])) == 40_000
    for name, targets, skew in [("topic", 712_960, 1.0), ("cites", 100_000, 0.6)]:
        weights = (np.arange(targets) + 10.0) ** -skew
        busiest = np.sort(np.bincount(edges[name][:, 1]))[-20:].sum()
        assert busiest / len(edges[name]) == pytest.approx(weights[:20].sum() / weights.sum(), 0.03)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "int8", "fp8"])
def test_features_written_in_a_smaller_type_are_those_that_preparing_gives(dtype):
    generate(output="plain", **TINY)
    folder = generate(output="small", feature_dtype=dtype, **TINY)
    assert not list(folder.glob("*/node_feat.npy"))
    prepared, written = IGBH("plain", feature_dtype=dtype), IGBH("small")
    assert written.feature_dtype == dtype
    assert np.array_equal(written.task.labels, prepared.task.labels)
    for name, table in prepared.features.items():
        assert torch.equal(written.features[name].decoded(), table.decoded())
        assert torch.equal(IGBH("small", feature_dtype="fp32").features[name].rows, table.decoded())


def test_features_drawn_in_parallel_do_not_depend_on_the_cores(monkeypatch):
    monkeypatch.setattr(writer, "_PIECE_VALUES", 64)
    rows = []
    for cores in (1, 5):
        monkeypatch.setattr(writer, "usable_cores", lambda count=cores: count)
        generate(output=f"on-{cores}", scale=0.01, features=16, classes=2, parallel=True)
        dataset = IGBH(f"on-{cores}")
        rows.append(dataset.features["paper"].rows.numpy())
    assert np.array_equal(*rows)
    assert len(np.unique(rows[0], axis=0)) == len(rows[0])
    # Noise of 1 around each class's centre shows that every piece is in its place.
    assert rows[0][dataset.task.labels == 0].std(0) == pytest.approx(np.ones(16), abs=0.15)


def test_a_full_shaped_graph_in_int8_runs_as_it_is():
    generate(output="graph", shape="full", papers=2_000, features=4, feature_dtype="int8")
    result = run(dataset_path="graph", random_weights=True, dtype="int8", device="cpu", count=8)
    assert result.backend["feature_dtype"] == "int8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"papers": 500}, "`papers` needs `shape` full"),
        ({"shape": "full", "scale": 2}, "takes its size from `papers`"),
        ({"shape": "full", "papers": 1}, "raise `papers`"),
    ],
)
def test_a_size_that_the_shape_cannot_take_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        generate(output="graph", **options)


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
