"""`serve --state` keeps every change that it has acknowledged."""

import asyncio
import os
import random
import shutil
import signal
import sqlite3
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import rgat_bench
from rgat_bench import InputError
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.serving.grouping import UpdateQueue
from rgat_bench.serving.state import journal
from rgat_bench.serving.state.identity import graph_digest
from tests.serving.servers import INFER, UPDATE, asking, outputs, serving, tensor
from tests.support import ROOT, wait_until
from tests.times.graphs import NODES, Weighted, assert_close, case, own_answers, times

FROZEN_JOURNAL = ROOT / "tests/formats/journal/1"


def edges(name, ends):
    datatype = "BYTES" if isinstance(ends[0][0], str) else "INT64"
    return tensor(name, ends, datatype, [2, len(ends[0])])


def rows(name, values):
    return tensor(name, values, "FP32", [len(values), len(values[0])])


def update(server, *inputs, **more):
    status, _, answer = server.ask(UPDATE, {"inputs": inputs, **more})
    assert status == 200, answer
    return answer


def ring(extra_edges=()):
    """Each node's output is the sum of the features that it is sent, which are powers of two."""
    ends = torch.tensor([*((n, (n + 1) % 8) for n in range(8)), *extra_edges]).T.contiguous()
    data = Data(x=2.0 ** torch.arange(8)[:, None], edge_index=ends, key=list("abcdefgh"))
    return {"dataset": data, "model": pyg.SimpleConv(), "id_attribute": "key", "state": "state"}


def sums(server, ids):
    reply = server.ask(INFER, {"inputs": [tensor("ids", list(ids), "BYTES")]})
    return outputs(reply).ravel().tolist()


def make_first_change(server):
    new_node = rows("new_nodes", [[256]]), tensor("new_ids", ["z"], "BYTES")
    first = update(server, *new_node, edges("new_edges", [["z", "c"], ["a", "z"]]), id="first")
    assert first == {"change": 1, "first_new_nodes": {"node": 8}}


def make_four_changes(server):
    make_first_change(server)
    update(server, edges("new_edges", [["a"], ["e"]]), parameters={"add_reverse": True})
    update(server, edges("removed_edges", [["a", "e"], ["b", "a"]]))
    assert update(server, tensor("ids", ["z"], "BYTES"), rows("rows", [[512]])) == {"change": 4}


AFTER_FOUR_CHANGES = [128 + 512, 0, 8 + 1, 4]  # of a, b, e and z


def test_changes_survive_a_kill_and_one_that_is_sent_again_counts_once():
    with serving(**ring()) as server:
        make_four_changes(server)
        assert sums(server, "abez") == AFTER_FOUR_CHANGES
        with pytest.raises(InputError, match="another server is using it"):
            rgat_bench.serve(**ring(), port=0)
        server.process.kill()
    with serving(**ring()) as server:
        assert sums(server, "abez") == AFTER_FOUR_CHANGES
        edge = edges("new_edges", [["a"], ["b"]])
        make_first_change(server)
        status, _, answer = server.ask(UPDATE, {"inputs": [edge], "id": "first"})
        assert (status, answer["error"]) == (400, "another update has had the id 'first'")
        with ThreadPoolExecutor(12) as threads:
            answers = threads.map(lambda n: update(server, edge, id=str(n % 3)), range(24))
            assert {answer["change"] for answer in answers} == {5, 6, 7}
        assert sums(server, "b") == [3]
        assert server.metric("last_change") == 7


def test_the_journal_of_format_1_opens_whole():
    shutil.copytree(FROZEN_JOURNAL, "state")
    with serving(**ring()) as server:
        assert sums(server, "abez") == AFTER_FOUR_CHANGES
        make_first_change(server)


def test_a_bad_update_changes_nothing_and_a_full_disk_loses_nothing():
    edge = edges("new_edges", [["a"], ["b"]])
    new_node = rows("new_nodes", [[1]]), tensor("new_ids", ["z"], "BYTES")
    with serving(**ring(), environment={"RGAT_BENCH_TOKEN": ""}) as server:
        for inputs, cause in [
            ([*new_node, edges("new_edges", [["z"], ["nobody"]])], "'nobody'"),
            ([edge, tensor("ids", ["a"], "BYTES"), rows("rows", [[1, 2]])], "rows of 1 features"),
            ([edge, tensor("ids", ["a"], "BYTES")], "needs their rows"),
            ([edge, tensor("k", [1])], "no input 'k'"),
            ([], "needs one of the inputs"),
        ]:
            status, _, answer = server.ask(UPDATE, {"inputs": inputs})
            assert status == 400
            assert cause in answer["error"]
        assert server.ask(UPDATE, {"inputs": [edge]}, {"Origin": "http://localhost"})[0] == 403
        assert server.ask(INFER, {"inputs": [edges("removed_edges", [["a"], ["b"]])]})[0] == 400
        assert update(server, edge) == {"change": 1}

        process = psutil.Process(server.process.pid)
        usual = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(
            psutil.RLIMIT_FSIZE, (Path("state/journal.sqlite-wal").stat().st_size, usual[1])
        )
        for inputs in ([*new_node, edge], [tensor("ids", ["a"], "BYTES"), rows("rows", [[9]])]):
            assert server.ask(UPDATE, {"inputs": inputs})[0] == 507
        assert sums(server, "b") == [2]
        process.rlimit(psutil.RLIMIT_FSIZE, usual)
        assert update(server, *new_node, edge) == {"change": 2, "first_new_nodes": {"node": 8}}
        server.process.kill()
    with serving(**ring()) as server:
        assert sums(server, "bz") == [3, 0]


def test_without_a_folder_there_is_no_route_and_with_one_it_needs_the_token():
    body = {"inputs": [edges("new_edges", [["a"], ["b"]])]}
    with serving(**ring() | {"state": None}) as server:
        assert server.ask(UPDATE, body)[0] == 404
    with serving(**ring(), environment={"RGAT_BENCH_TOKEN": "secret"}) as server:
        assert server.ask(UPDATE, body)[0] == 401
        assert server.ask(UPDATE, body, {"Authorization": "Bearer secret"})[0] == 200
    with pytest.raises(InputError, match="workers cannot follow"):
        rgat_bench.serve(**ring(), workers=2)


@pytest.mark.slow
def test_a_journal_goes_to_another_graph_only_from_a_change_that_the_user_names():
    shutil.copytree(FROZEN_JOURNAL, "state")
    exported = ring([(8, 0), (2, 8), (0, 4), (4, 0)])  # after the second change
    data = exported["dataset"]
    data.x, data.key = torch.cat([data.x, torch.tensor([[256.0]])]), [*data.key, "z"]
    for first, cause in [
        (None, "changes 1 to 4, which were made to another graph"),
        (6, "must be 1 to 5"),
        (1, "cannot be applied: there is a node with the id 'z' already"),
    ]:
        with pytest.raises(InputError, match=cause):
            rgat_bench.serve(**exported, state_from=first, port=0)
    for first in (3, None):
        with serving(**exported, state_from=first) as server:
            assert sums(server, "abez") == AFTER_FOUR_CHANGES


def test_a_graph_is_another_if_any_one_row_edge_or_time_is_and_not_for_its_labels():
    def digest(change):
        torch.manual_seed(0)
        data = Data(torch.randn(3000, 2), torch.randint(3000, (2, 9000)), y=torch.ones(3000).long())
        data.edge_time, data.test_mask = torch.arange(9000), torch.rand(3000) < 0.5
        change(data)
        dataset = resolve(EngineSettings.of({"dataset": data, "model": pyg.SAGEConv(2, 3)})).dataset
        return graph_digest(dataset, OwnIds(dataset, None, ()))

    usual = digest(lambda data: None)
    assert digest(lambda data: data.y.zero_()) == usual
    assert digest(lambda data: data.test_mask.logical_not_()) == usual
    assert digest(lambda data: data.x[1234].add_(1)) != usual
    assert digest(lambda data: data.edge_index[0, 4321].zero_()) != usual
    assert digest(lambda data: data.edge_time[4321].zero_()) != usual


@pytest.mark.slow
def test_odd_ids_and_far_dates_come_back_as_they_were_given():
    mine = ring([(0, 2)]) | {"time_attribute": "edge_time", "ignore_edge_attributes": True}
    mine["dataset"].key = torch.arange(8)
    mine["dataset"].edge_time = torch.full([9], 1_700_000_000)
    ids = ["007", "-0", "9" * 30]
    far = tensor("new_attributes.edge_time", ["9999-12-31"], "BYTES")

    def asked(server):
        inputs = [tensor("ids", ["7", *ids], "BYTES"), tensor("time", [1_800_000_000])]
        return outputs(server.ask(INFER, {"inputs": inputs})).ravel().tolist()

    with serving(**mine) as server:
        update(server, rows("new_nodes", [[0], [0], [0]]), tensor("new_ids", ids, "BYTES"))
        update(server, edges("new_edges", [["3"], ["007"]]), far)
        assert asked(server) == [64, 0, 0, 0]
        assert sums(server, ["007"]) == [8]
    with serving(**mine) as server:
        assert asked(server) == [64, 0, 0, 0]
        assert sums(server, ["007"]) == [8]


class Parity(torch.nn.Module):
    def forward(self, x, edge_index, edge_time):
        ages = pyg.SimpleConv()(torch.ones(len(x), 1), edge_index, edge_time.sign())
        return (x % 2).float() + 10 * ages


def test_large_integers_and_rounded_times_give_the_same_answers_after_a_restart():
    data = Data(torch.arange(8)[:, None], ring()["dataset"].edge_index, edge_time=torch.ones(8))
    mine = {"dataset": data, "model": Parity(), "state": "state", "time_attribute": "edge_time"}
    late = tensor("new_attributes.edge_time", [2**24 + 1], "FP64")  # float32 has only 2**24
    question = {"inputs": [tensor("ids", [8]), tensor("time", [2**24])]}
    with serving(**mine) as server:
        update(server, tensor("new_nodes", [[2**53 + 1]], shape=[1, 1]))
        update(server, rows("new_nodes", [[2]]), edges("new_edges", [[0], [8]]), late)
        assert outputs(server.ask(INFER, question)).item() == 11
    with serving(**mine) as server:
        assert outputs(server.ask(INFER, question)).item() == 11


def test_a_stored_change_that_cannot_be_applied_stops_the_server_though_its_client_has_gone():
    stops = []
    lost = journal.LostStateError("lost")
    done = Future()
    updater = SimpleNamespace(submit=lambda requests: done, lost=lost)

    async def send_and_leave():
        queue = UpdateQueue(updater, 1, stops.append)
        waiting = asyncio.create_task(queue.acknowledged(None))
        await asyncio.sleep(0.01)
        waiting.cancel()
        done.set_result([lost])
        await asyncio.sleep(0.01)

    asyncio.run(send_and_leave())
    assert stops == [lost]


def test_a_journal_keeps_no_edge_that_has_gone_and_only_the_latest_ids(monkeypatch):
    with serving(**ring()) as server:
        for _ in range(20):
            update(server, edges("new_edges", [["a"], ["c"]]))
            update(server, edges("removed_edges", [["a"], ["c"]]))
    monkeypatch.setattr(journal, "REMEMBERED_CHANGES", 2)
    with closing(journal.Journal(Path("state"))) as kept:
        assert kept.sql.execute("SELECT * FROM edges").fetchall() == []
        assert kept.sql.execute("SELECT is_in_graph FROM removals").fetchall() == [(0,)]
        with kept.transaction():
            for change in (41, 42, 43):
                kept.remember(change, str(change), b"", "{}")
            kept.advance_to(43)
        assert list(map(kept.answer_to, ["41", "42", "43"])) == [None, (b"", "{}"), (b"", "{}")]
    with closing(sqlite3.connect("state/journal.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="has format 2: upgrade"):
        journal.Journal(Path("state"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weighted", "centred"])
def test_random_changes_kills_and_reloads_always_give_plain_pygs_answer(name):
    data, module = case(name, "edges")
    torch.save(data, "graph.pt")
    torch.save(module.state_dict(), "state.pt")
    mine = {
        "dataset_path": "graph.pt",
        "model_path": "state.pt",
        "state": "state",
        "time_attribute": "when",
    }
    mine["model_name"] = f"tests.times.graphs:{type(module).__name__}"
    choose = random.Random(0).choice

    def change():
        count = len(data.x)
        inputs, ends = [], data.edge_index[:, torch.randint(data.num_edges, (4,))]
        graph = data.clone()
        if choose([True, False]):
            inputs.append(edges("removed_edges", ends.tolist()))
            graph = graph.edge_subgraph(
                ~(graph.edge_index[:, :, None] == ends[:, None]).all(0).any(1)
            )
        if choose([True, False, False]):
            graph.x[count - 1] = row = torch.randn(6)
            inputs += [tensor("ids", [count - 1]), rows("rows", [row.tolist()])]
        row, ends = (
            torch.randn(1, 6),
            torch.cat([ends[:, :1], torch.randint(NODES - 9, count + 1, (2, 5))], 1),
        )
        new = {"when": times(6)} | (
            {"edge_weight": torch.rand(6)} if isinstance(module, Weighted) else {}
        )
        inputs += [rows("new_nodes", row.tolist()), edges("new_edges", ends.tolist())]
        for key, values in new.items():
            inputs.append(
                tensor(
                    f"new_attributes.{key}", values.tolist(), "INT64" if key == "when" else "FP32"
                )
            )
            graph[key] = torch.cat([graph[key], values])
        graph.x, graph.edge_index = (
            torch.cat([graph.x, row]),
            torch.cat([graph.edge_index, ends], 1),
        )
        update(server, *inputs)
        return graph

    with ExitStack() as running:
        server = running.enter_context(serving(**mine))
        for step in range(1, 37):
            data = change()
            if step % 12 == 0:
                server.process.kill()
                running.close()
                server = running.enter_context(serving(**mine))
            elif step % 12 == 5:
                torch.nn.init.normal_(next(module.parameters()))
                torch.save(module.state_dict(), "state.pt")
                os.kill(server.process.pid, signal.SIGHUP)
                data = change()  # it comes during the reload
                wait_until(lambda server=server: 'outcome="done"' in server.ask("/metrics")[2])
            ids, at = list(range(len(data.x) - 10, len(data.x))), times(10).tolist()
            found = outputs(
                server.ask(INFER, {"inputs": [*asking(*ids)["inputs"], tensor("time", at)]})
            )
            assert_close(torch.tensor(found).float(), own_answers(module, data, ids, at))
