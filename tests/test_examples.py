import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "data"),
    [
        pytest.param("dblp_graphsage", "dblp", marks=pytest.mark.slow),
        ("tolokers_gat", "tolokers/tolokers.npz"),
    ],
)
def test_an_example_scores_through_loadgen_as_in_plain_pyg(shared, script, data):
    command = [sys.executable, ROOT / "examples" / f"{script}.py", shared / "data" / data]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    good, total = map(int, re.search(r"Plain PyG: (\d+) of (\d+)", printed).groups())
    assert good > 0.7 * total
    assert re.search(f"good={good}, total={total}, .*VALID", printed)
    if theirs := re.search(r"ROC-AUC is (\S+)", printed):
        assert float(re.search(r"roc_auc=([\d.]+)", printed)[1]) == pytest.approx(
            float(theirs[1]), abs=1e-5
        )
    assert len(re.findall(r"[\d.]+ samples/s", printed)) == 2


@pytest.mark.slow
def test_the_files_and_the_server_give_plain_pygs_outputs_on_dblp(shared):
    command = [sys.executable, ROOT / "examples" / "dblp_serving.py", shared / "data" / "dblp"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    good, total = map(int, re.search(r"Plain PyG: (\d+) of (\d+)", printed).groups())
    differences = list(map(float, re.findall(r"plain PyG's by (\S+)", printed)))
    assert good > 0.7 * total
    assert len(differences) == 4
    assert float(re.search(r"moves its author's outputs by (\S+)", printed)[1]) > 1e-2
    assert max(differences) < 1e-4


@pytest.mark.slow
def test_a_recommender_gets_pygs_recall_and_its_own_top_ten_in_a_file_and_a_server(shared):
    command = [sys.executable, ROOT / "examples" / "dblp_recommender.py", shared / "data" / "dblp"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    theirs = float(re.search(r"recall at ten is (\S+)", printed)[1])
    assert theirs > 20 * 10 / 14_328  # twenty times what chance gives
    assert float(re.search(r"recall=([\d.]+)", printed)[1]) == pytest.approx(theirs, abs=1e-6)
    assert "has 40570 rows, such as {'source': 'author-0', 'rank': 1, 'target': 'paper-" in printed
    differences = list(map(float, re.findall(r"plain PyG's by (\S+)", printed)))
    assert len(differences) == 2
    assert max(differences) < 1e-4


@pytest.mark.slow
def test_the_late_hours_of_tennis_get_plain_pygs_score_without_their_future(shared):
    file = shared / "data" / "tennis" / "twitter_tennis_rg17.json"
    command = [sys.executable, ROOT / "examples" / "tennis_in_time.py", file]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    theirs = float(re.search(r"absolute error is (\S+)", printed)[1])
    assert theirs < float(re.search(r"last hour gives (\S+)", printed)[1])
    assert float(re.search(r"mae=([\d.]+)", printed)[1]) == pytest.approx(theirs, abs=1e-5)
    in_time, with_the_future = map(float, re.findall(r"plain PyG's by (\S+)", printed))
    assert in_time < 1e-4
    assert with_the_future > 0.1
