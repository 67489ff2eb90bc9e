"""One server scores pairs, recommends and answers for every node type, under the user's ids."""

import numpy as np
import pytest
import torch

import rgat_bench
from tests.links.models import (
    ITEMS,
    RATES,
    USERS,
    Recommender,
    allowed_scores,
    assert_best,
    assert_close,
    own_scores,
    shop,
    with_new_user,
)
from tests.serving.servers import outputs, serving, tensor

pytest.importorskip("aiohttp")
http = pytest.importorskip("tritonclient.http")


def texts(name, values, shape=None):
    return tensor(name, values, "BYTES", shape)


@pytest.fixture(scope="module")
def named():
    data, model = shop(), Recommender()
    data["user"].key = [f"u{n}" for n in range(USERS)]
    data["item"].key = [f"é{n}" for n in range(ITEMS)]
    with serving(dataset=data, model=model, id_attribute="key", max_ids=200) as server:
        yield server, data, model


def recommended(reply):
    assert reply[0] == 200, reply[2]
    return {each["name"]: np.reshape(each["data"], each["shape"]) for each in reply[2]["outputs"]}


def test_pairs_and_any_types_nodes_get_the_modules_outputs(named):
    server, data, model = named
    found = outputs(server.ask(body={"inputs": [texts("pairs", ["u1", "u2", "é3", "é3"], [2, 2])]}))
    assert_close(
        torch.tensor(found[:, 0]).float(), own_scores(model, data, torch.tensor([[1, 2], [3, 3]]))
    )
    found = outputs(
        server.ask(body={"inputs": [texts("ids", ["é5"]), texts("node_type", ["item"])]})
    )
    z = model.encoder(data.x_dict, data.edge_index_dict)["item"].detach()
    assert_close(torch.tensor(found).float(), z[[5]])


def test_a_new_user_gets_recommendations_and_a_count_of_them(named):
    server, data, model = named
    new, grown = with_new_user(data, [1, 2])
    inputs = [
        texts("ids", ["new"]),
        tensor("k", [3]),
        texts("candidates", ["é1", "é5", "é6"]),
        tensor("new_nodes.user", new["new_nodes"].tolist(), "FP32", [1, 6]),
        texts("new_ids.user", ["new"]),
        texts("new_edges.user__rates__item", ["new", "new", "é1", "é2"], [2, 2]),
        texts("new_edges.item__rev_rates__user", ["é1", "é2", "new", "new"], [2, 2]),
    ]
    found = recommended(server.ask(body={"inputs": inputs}))
    scores, places = allowed_scores(model, grown)[USERS, 5:7].sort(descending=True)
    assert found["targets"].tolist() == [[*(f"é{5 + n}" for n in places.tolist()), ""]]
    assert found["counts"].tolist() == [2]
    assert_close(torch.tensor(found["scores"][0, :2]).float(), scores)


@pytest.mark.parametrize("binary", [(), ("targets",), ("targets", "scores", "counts")], ids=len)
@pytest.mark.parametrize("repeats", [1, 5])
def test_tritons_client_reads_short_and_long_answers_in_any_form(named, binary, repeats):
    server, data, model = named
    given = {
        "ids": ("BYTES", np.array(data["user"].key * repeats, object)),
        "k": ("INT64", np.array([ITEMS])),
    }
    inputs = [http.InferInput(n, v.shape, t).set_data_from_numpy(v) for n, (t, v) in given.items()]
    names = "targets", "scores", "counts"
    wanted = [http.InferRequestedOutput(name, name in binary) for name in names]
    with http.InferenceServerClient(server.url.removeprefix("http://")) as client:
        targets, scores, counts = map(client.infer("model", inputs, outputs=wanted).as_numpy, names)
    as_number = np.vectorize(lambda t: int((t.decode() if "targets" in binary else t)[1:] or -1))
    scores = np.where(np.arange(ITEMS) < counts[:, None], scores, -np.inf).astype(np.float32)
    found = torch.tensor(as_number(targets)), torch.tensor(scores)
    assert_best(found, allowed_scores(model, data).repeat(repeats, 1))


@pytest.mark.parametrize(
    ("inputs", "status", "cause"),
    [
        ([texts("pairs", ["u1", "u1"], [2, 1])], 400, "no item with the id 'u1'"),
        ([texts("pairs", ["u1", "é1"])], 400, "shape [2, "),
        ([tensor("pairs", [0] * 402, shape=[2, 201])], 413, "at most 200 pairs"),
        ([tensor("pairs", [0, 0], shape=[2, 1]), tensor("k", [1])], 400, "k does not apply"),
        ([tensor("ids", [0]), tensor("k", [0])], 400, "at least 1"),
        ([tensor("ids", [0]), tensor("k", [201])], 413, "at most 200 targets"),
        ([tensor("ids", [0]), tensor("k", [1.5], "FP32")], 400, "one integer"),
        ([tensor("ids", [0]), tensor("candidates", [1])], 400, "without k"),
        ([tensor("ids", [0]), tensor("k", [1]), tensor("candidates", [ITEMS])], 400, "outside"),
        ([tensor("ids", [0]), texts("node_type", ["shop"])], 400, "no node type 'shop'"),
    ],
)
def test_a_bad_request_is_told_why(named, inputs, status, cause):
    found, _, body = named[0].ask(body={"inputs": inputs})
    assert (found, cause in body["error"]) == (status, True), body


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 2])
def test_loadgen_scores_an_endpoints_links_as_it_does_the_engines(workers):
    data, model = shop(), Recommender()
    with serving(dataset=data, model=model, workers=workers) as server:
        for task in ({"link": RATES}, {"recommend": 5}):
            same = {"dataset": data, "accuracy": True, **task}
            theirs = rgat_bench.run(**same, backend="http", url=server.url)
            ours = rgat_bench.run(**same, model=model, device="cpu")
            assert theirs.accuracy_results == ours.accuracy_results
