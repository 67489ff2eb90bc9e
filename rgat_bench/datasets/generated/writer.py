"""Writes random graphs in IGBH's layout, with labels that R-GAT can learn.

Edges are drawn with no regard to labels. Every other node then takes the class of one of the nodes
that point to it, and each node's features are its class's centre plus noise.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from rgat_bench.datasets.generated.edges import Shuffle, write_streamed_edges, write_tabled_edges
from rgat_bench.datasets.generated.recipe import GraphRecipe
from rgat_bench.datasets.igbh.layout import (
    CITES,
    GENERATED_MARKER,
    LABEL_FILES,
    STORED_RELATIONS,
    folder_name,
)
from rgat_bench.datasets.igbh.sources import encoded_files
from rgat_bench.errors import InputError, writing
from rgat_bench.files.disk import require_space
from rgat_bench.files.folders import scratch_folder
from rgat_bench.graph.features import DTYPES, FeatureTable, row_bytes
from rgat_bench.graph.stores.arrays import array_file, as_bits, stored_type
from rgat_bench.host.limits import usable_cores
from rgat_bench.records.progress import timed_progress

_CENTRE_LENGTH = 6.0  # against noise of 1 in each direction
_PIECE_VALUES = 1 << 20
_PIECES_AT_ONCE = 64


def write_graph(root: Path, recipe: GraphRecipe) -> Path:
    """Writes `root/<size>/processed`, which appears whole or not at all, and returns it."""
    destination = root / recipe.size / "processed"
    if destination.exists():
        raise InputError(f"{destination} already exists; choose another --output")
    if (validation := recipe.validation_papers) >= (papers := recipe.node_counts["paper"]):
        raise InputError(
            f"{validation:,} validation papers leave none of the {papers:,} for training: "
            f"raise {'--papers' if recipe.shape == 'full' else '--scale'} or lower --validation"
        )
    with writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(destination.parent) as scratch:
            _check_space(destination.parent, recipe)  # now that a killed job's files are gone
            folder = scratch / "processed"
            rng = np.random.default_rng(recipe.seed)
            classes = _write_edges(folder, recipe, rng)
            _write_features(folder, recipe, classes, rng)
            _write_labels_and_split(folder, recipe, classes["paper"], rng)
            (folder / GENERATED_MARKER).write_text(recipe.as_json())
            folder.rename(destination)
    return destination


def _check_space(folder: Path, recipe: GraphRecipe) -> None:
    counts = recipe.node_counts
    dtype = DTYPES[recipe.feature_dtype]
    features = row_bytes(recipe.features, dtype) * sum(counts.values())
    needed = features + 16 * (_edge_total(recipe) + counts["paper"])
    remedy = "; --feature-dtype int8 makes the features smaller" if dtype.itemsize > 1 else ""
    require_space(folder, needed, "the graph", remedy)


def _edge_total(recipe: GraphRecipe) -> int:
    return sum(recipe.edges(relation.name).total for relation in STORED_RELATIONS)


def _write_edges(
    folder: Path, recipe: GraphRecipe, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns every node's class."""
    counts = recipe.node_counts
    classes = {n: rng.integers(recipe.classes, size=counts[n]).astype(np.int16) for n in counts}
    write = write_streamed_edges if recipe.shape == "full" else write_tabled_edges
    written = 0
    report = timed_progress("Generating edges")
    for relation in STORED_RELATIONS:
        source, name, target = relation
        file = folder / folder_name(relation) / "edge_index.npy"
        file.parent.mkdir(parents=True)
        for piece in write(file, recipe.edges(name), counts[source], counts[target], rng):
            if relation != CITES:
                classes[target][piece[:, 1]] = classes[source][piece[:, 0]]
            report((written := written + len(piece)) / _edge_total(recipe))
    return classes


def _write_features(
    folder: Path, recipe: GraphRecipe, classes: dict[str, np.ndarray], rng: np.random.Generator
) -> None:
    centres = rng.standard_normal((recipe.classes, recipe.features), np.float32)
    centres *= _CENTRE_LENGTH / np.linalg.norm(centres, axis=1, keepdims=True)
    written = 0
    total = sum(map(len, classes.values()))
    report = timed_progress("Generating features")
    for node_type, node_classes in classes.items():
        for rows in _write_rows(folder / node_type, recipe, centres, node_classes, rng):
            report((written := written + rows) / total)


def _write_rows(
    folder: Path,
    recipe: GraphRecipe,
    centres: np.ndarray,
    classes: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[int]:
    """Writes one node type's features, and yields the number of rows in each piece."""
    folder.mkdir()
    row_file, scale_file = encoded_files(folder, recipe.feature_dtype)
    dtype = DTYPES[recipe.feature_dtype]
    shape = (len(classes), recipe.features)
    with ExitStack() as files:
        rows = files.enter_context(array_file(row_file, stored_type(dtype), shape))
        if dtype.itemsize == 1:
            scales = files.enter_context(array_file(scale_file, np.float32, shape[:1]))
        for table in _drawn_rows(recipe, centres, classes, rng):
            rows(as_bits(table.rows))
            if table.scales is not None:
                scales(table.scales.numpy())
            yield len(table)


def _drawn_rows(
    recipe: GraphRecipe, centres: np.ndarray, classes: np.ndarray, rng: np.random.Generator
) -> Iterator[FeatureTable]:
    step = max(1, _PIECE_VALUES // recipe.features)

    def draw(start: int, generator: np.random.Generator) -> FeatureTable:
        values = centres[classes[start : start + step]]
        values += generator.standard_normal(values.shape, np.float32)
        return FeatureTable.over(values).converted(DTYPES[recipe.feature_dtype])

    starts = range(0, len(classes), step)
    if not recipe.parallel:
        yield from (draw(start, rng) for start in starts)
        return
    with ThreadPoolExecutor(usable_cores()) as threads:
        for first in range(0, len(starts), _PIECES_AT_ONCE):
            group = starts[first : first + _PIECES_AT_ONCE]
            yield from threads.map(draw, group, rng.spawn(len(group)))


def _write_labels_and_split(
    folder: Path, recipe: GraphRecipe, labels: np.ndarray, rng: np.random.Generator
) -> None:
    for class_count, name in LABEL_FILES.items():
        np.save(folder / "paper" / name, (labels % class_count).astype(np.float32))
    papers = len(labels)
    validation = recipe.validation_papers
    order = Shuffle(papers, rng) if recipe.shape == "full" else rng.permutation(papers).take
    end = min(papers, validation + max(1, int(0.6 * papers)))
    torch.save(torch.from_numpy(order(np.arange(validation))), folder / "val_idx.pt")
    torch.save(torch.from_numpy(order(np.arange(validation, end))), folder / "train_idx.pt")
