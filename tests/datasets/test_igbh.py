import numpy as np
import pytest
import torch
from scipy.sparse import coo_matrix

from rgat_bench import IGBH, InputError
from rgat_bench.datasets.igbh.layout import CITES
from rgat_bench.graph.topology import Relation
from tests.support import assert_same_dataset


def edge_list(dataset, relation):
    offsets, sources = dataset.graph.adjacency[relation]
    targets = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return sorted(zip(sources.tolist(), targets.tolist(), strict=True))


def test_citations_go_both_ways_with_one_self_loop_each(igbh_copy):
    np.save(
        igbh_copy / "paper__cites__paper/edge_index.npy", [[0, 1], [0, 1], [2, 2], [2, 2], [3, 0]]
    )
    loops = [(paper, paper) for paper in range(300)]
    both_ways = [(0, 1), (0, 1), (1, 0), (1, 0), (3, 0), (0, 3)]
    assert edge_list(IGBH(igbh_copy), CITES) == sorted(loops + both_ways)


def test_other_relations_get_a_reverse_and_last_nodes_may_be_isolated(igbh_copy):
    np.save(igbh_copy / "paper__topic__fos/edge_index.npy", [[4, 1], [0, 2]])
    dataset = IGBH(igbh_copy)
    assert len(dataset.graph.adjacency) == 11
    assert edge_list(dataset, Relation("paper", "topic", "fos")) == [(0, 2), (4, 1)]
    assert edge_list(dataset, Relation("fos", "rev_topic", "paper")) == [(1, 4), (2, 0)]
    assert dataset.graph.node_counts["fos"] == len(np.load(igbh_copy / "fos/node_feat.npy"))


@pytest.mark.parametrize(("classes", "file"), [(2983, "node_label_2K"), (19, "node_label_19")])
def test_a_sample_is_a_validation_paper_with_its_label(igbh, classes, file):
    dataset, papers = IGBH(igbh, num_classes=classes), torch.load(igbh / "val_idx.pt")
    assert dataset.task.query_nodes.tolist() == papers.tolist()
    labels = np.load(igbh / f"paper/{file}.npy")[papers]
    assert dataset.task.labels_of(dataset.task.query_nodes).tolist() == labels.tolist()


@pytest.mark.parametrize("path", ["copy", "copy/tiny", "copy/tiny/processed"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_any_of_its_folders_names_the_dataset(igbh, igbh_copy, path, in_memory):
    assert_same_dataset(IGBH(path, in_memory=in_memory), IGBH(igbh))


def test_files_without_a_header_read_the_same(igbh, igbh_copy):
    for name in ("paper/node_feat", "author/node_feat", "paper/node_label_2K"):
        np.load(igbh / f"{name}.npy").tofile(igbh_copy / f"{name}.npy")
    assert_same_dataset(IGBH(igbh_copy), IGBH(igbh))


@pytest.mark.parametrize("dtype", ["int32", "uint16", ">i8"])
def test_any_integer_type_order_and_shuffle_of_edges_reads_the_same(igbh, igbh_copy, dtype):
    for file in igbh_copy.glob("*/edge_index.npy"):
        np.save(file, np.asfortranarray(np.load(file)[::-1].astype(dtype)))
    assert_same_dataset(IGBH(igbh_copy), IGBH(igbh))


@pytest.mark.parametrize("layout", ["CSC", "CSR"])
def test_compressed_layouts_read_the_same(igbh, igbh_copy, layout):
    for file in igbh_copy.glob("*/edge_index.npy"):
        if file.parent.name.endswith(("journal", "conference")):
            continue  # as in the small sizes
        edges = np.load(file)
        if "cites" in file.parent.name:
            edges, loops = (
                edges[edges[:, 0] != edges[:, 1]],
                np.arange(300).repeat(4).reshape(-1, 2),
            )
            edges = np.vstack([edges, edges[:, ::-1], loops])
        grouped, other = edges.T[::-1] if layout == "CSC" else edges.T
        matrix = coo_matrix((other + 1, (grouped, np.arange(len(edges))))).tocsr()
        (compressed := igbh_copy / layout / file.parent.name).mkdir(parents=True)
        torch.save(torch.tensor(matrix.indptr).long(), compressed / "indptr.pt")
        torch.save(torch.tensor(matrix.data - 1), compressed / "indices.pt")
        file.unlink()
    assert_same_dataset(IGBH(igbh_copy, layout=layout), IGBH(igbh))


@pytest.mark.parametrize("name", ["author/node_feat.npy", "paper__topic__fos/edge_index.npy"])
def test_a_truncated_file_is_refused_with_both_sizes(igbh_copy, name):
    whole = (igbh_copy / name).read_bytes()
    (igbh_copy / name).write_bytes(whole[:-40])
    with pytest.raises(InputError, match=f"{name}.*{len(whole) - 40:,}.*{len(whole):,}"):
        _ = IGBH(igbh_copy).graph


@pytest.mark.parametrize("value", [-1, 10**6, 2**32])
def test_an_edge_out_of_range_is_refused(igbh_copy, value):
    np.save(igbh_copy / "paper__topic__fos/edge_index.npy", [[0, value]])
    with pytest.raises(InputError, match=f"paper__topic__fos.*fos {value},"):
        _ = IGBH(igbh_copy).graph


def test_a_validation_paper_out_of_range_is_refused(igbh_copy):
    torch.save(torch.tensor([1, 300]), igbh_copy / "val_idx.pt")
    with pytest.raises(InputError, match=r"val_idx\.pt.*paper 300"):
        IGBH(igbh_copy)


@pytest.mark.parametrize("value", [2983, np.nan])
def test_a_label_out_of_range_is_refused(igbh_copy, value):
    np.save(igbh_copy / "paper/node_label_2K.npy", np.full(300, value, np.float32))
    with pytest.raises(InputError, match=rf"node_label_2K\.npy has label {value}"):
        IGBH(igbh_copy)


def test_a_missing_size_says_where_it_was_expected(igbh_copy):
    with pytest.raises(InputError, match="expected copy/small/processed/paper"):
        IGBH("copy", "small")


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8"])
def test_features_of_any_type_and_order_read_the_same(igbh, igbh_copy, dtype):
    for file in igbh_copy.glob("*/node_feat.npy"):
        np.save(file, np.asfortranarray(np.load(file).astype(dtype)))
    assert_same_dataset(IGBH(igbh_copy), IGBH(igbh))


def test_half_precision_tensors_serve_when_they_are_all_that_there_is(igbh, igbh_copy):
    for file in igbh_copy.glob("*/node_feat.npy"):
        torch.save(torch.tensor(np.load(file)).half(), file.with_name("node_feat_fp16.pt"))
        file.unlink()
    assert_same_dataset(IGBH(igbh_copy), IGBH(igbh, feature_dtype="fp16"))


@pytest.mark.parametrize("has_header", [True, False])
def test_labels_beyond_the_last_paper_are_ignored(igbh, igbh_copy, has_header):
    labels, features = (igbh_copy / f"paper/node_{name}.npy" for name in ("label_2K", "feat"))
    np.append(np.load(labels), np.ones(7, np.float32)).tofile(labels)
    if not has_header:
        np.load(features).tofile(features)
    assert_same_dataset(IGBH(igbh_copy), IGBH(igbh))


def test_features_that_lack_whole_rows_do_not_pass_for_spare_labels(igbh_copy):
    np.load(file := igbh_copy / "paper/node_feat.npy")[:200].tofile(file)
    with pytest.raises(InputError, match=r"has 200 papers .* has 300: one of them is truncated"):
        IGBH(igbh_copy)
