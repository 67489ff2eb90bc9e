"""Writes random graphs in IGBH's layout, with labels that R-GAT can learn.

Edges are drawn with no regard to labels. Every other node then takes the class of one of the nodes
that point to it, and each node's features are its class's centre plus noise.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.lib.format import open_memmap

from rgat_bench.datasets.disk import require_space
from rgat_bench.datasets.igbh_layout import (
    CITES,
    GENERATED_MARKER,
    LABEL_FILES,
    STORED_RELATIONS,
    folder_name,
)
from rgat_bench.datasets.recipe import EDGES, NODES, GraphRecipe
from rgat_bench.errors import InputError, writing
from rgat_bench.progress import report_progress

_CENTRE_LENGTH = 6.0  # against noise of 1 in each direction
_PIECE_VALUES = 1 << 24


def write_graph(root: Path, recipe: GraphRecipe) -> Path:
    """Writes `root/<size>/processed`, which appears whole or not at all, and returns it."""
    destination = root / recipe.size / "processed"
    if destination.exists():
        raise InputError(f"{destination} already exists; choose another --output")
    counts = {node_type: recipe.scaled(count) for node_type, count in NODES.items()}
    validation = recipe.validation or recipe.scaled(5_000)
    if validation >= counts["paper"]:
        raise InputError(
            f"{validation:,} validation papers leave none of the {counts['paper']:,} for training: "
            "raise --scale or lower --validation"
        )
    with writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        _check_space(destination.parent, recipe, counts)
        with TemporaryDirectory(dir=destination.parent, prefix=".generating-") as scratch:
            folder = Path(scratch) / "processed"
            rng = np.random.default_rng(recipe.seed)
            classes = _write_edges(folder, recipe, counts, rng)
            _write_features(folder, recipe, classes, rng)
            _write_labels_and_split(folder, classes["paper"], validation, rng)
            (folder / GENERATED_MARKER).write_text(
                recipe.model_dump_json(include=set(GraphRecipe.model_fields), indent=2)
            )
            folder.rename(destination)
    return destination


def _check_space(folder: Path, recipe: GraphRecipe, counts: dict[str, int]) -> None:
    edges = sum(recipe.scaled(edges.total) for edges in EDGES.values())
    needed = 4 * recipe.features * sum(counts.values()) + 16 * (edges + counts["paper"])
    require_space(folder, needed, "the graph")


def _write_edges(
    folder: Path, recipe: GraphRecipe, counts: dict[str, int], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns every node's class."""
    classes = {name: rng.integers(recipe.classes, size=n) for name, n in counts.items()}
    for relation in STORED_RELATIONS:
        total, source_skew, target_skew = EDGES[relation.name]
        file = folder / folder_name(relation) / "edge_index.npy"
        edges = _create(file, np.int64, (recipe.scaled(total), 2))
        _draw_ends(edges[:, 0], counts[relation.source], source_skew, rng)
        _draw_ends(edges[:, 1], counts[relation.target], target_skew, rng)
        # MLCommons' reference counts a type's nodes by the largest id that has an edge.
        edges[-1, 1] = counts[relation.target] - 1
        if relation != CITES:
            for start in range(0, len(edges), _PIECE_VALUES):
                sources, targets = edges[start : start + _PIECE_VALUES].T
                classes[relation.target][targets] = classes[relation.source][sources]
    return classes


def _draw_ends(ends: np.ndarray, count: int, skew: float | None, rng: np.random.Generator) -> None:
    by_rank = rng.permutation(count)
    if skew is None:
        ends[:] = by_rank[: len(ends)]
        return
    weights = (np.arange(count) + 10.0) ** -skew
    cumulative = np.cumsum(weights / weights.sum())
    cumulative /= cumulative[-1]
    for start in range(0, len(ends), _PIECE_VALUES):
        piece = ends[start : start + _PIECE_VALUES]
        # As `rng.choice`, but searching in order, which is many times faster on a large graph.
        order = np.argsort(draws := rng.random(len(piece)))
        piece[order] = by_rank[cumulative.searchsorted(draws[order], "right")]


def _write_features(
    folder: Path, recipe: GraphRecipe, classes: dict[str, np.ndarray], rng: np.random.Generator
) -> None:
    centres = rng.standard_normal((recipe.classes, recipe.features), np.float32)
    centres *= _CENTRE_LENGTH / np.linalg.norm(centres, axis=1, keepdims=True)
    step = max(1, _PIECE_VALUES // recipe.features)
    written, total = 0, sum(map(len, classes.values()))
    for node_type, node_classes in classes.items():
        file = folder / node_type / "node_feat.npy"
        rows = _create(file, np.float32, (len(node_classes), recipe.features))
        for start in range(0, len(rows), step):
            means = centres[node_classes[start : start + step]]
            rows[start : start + step] = means + rng.standard_normal(means.shape, np.float32)
            written += len(means)
            report_progress("Generating features", written / total)


def _write_labels_and_split(
    folder: Path, labels: np.ndarray, validation: int, rng: np.random.Generator
) -> None:
    for class_count, name in LABEL_FILES.items():
        np.save(folder / "paper" / name, (labels % class_count).astype(np.float32))
    order = rng.permutation(len(labels))
    training = order[validation:][: max(1, int(0.6 * len(labels)))]
    torch.save(torch.tensor(order[:validation]), folder / "val_idx.pt")
    torch.save(torch.tensor(training), folder / "train_idx.pt")


def _create(file: Path, dtype: type, shape: tuple[int, int]) -> np.ndarray:
    file.parent.mkdir(parents=True)
    return open_memmap(file, "w+", dtype, shape)
