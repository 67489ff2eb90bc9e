"""What goes wrong for users of other harnesses. test_main.py has crashes, signals and flags."""

import json
import os
import re
import shutil
import subprocess
from collections import namedtuple
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from rgat_bench.cli.main import main
from rgat_bench.harness.accuracy_log import read_answers
from tests.models.test_checkpoint import MakesAFolder
from tests.support import PROGRAM, flags

DATA = Path("data/tiny/processed")
LOG = Path("output/mlperf_log_accuracy.json")
RUN = ["--dataset-path=data", "--model-path=data/RGAT.pt", "--device=cpu", "--sampling=disjoint"]


@pytest.fixture(autouse=True)
def data(small):
    shutil.copytree(small["dataset_path"], "data")


@pytest.fixture(scope="module")
def clean_log(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    assert main([*RUN, *flags(small), "--accuracy", f"--output={folder}"]) == 0
    return (folder / LOG.name).read_text()


def results():
    return json.loads(Path("output/results.json").read_text())


def with_older_pyg_names(file):
    ends = {}
    for source, name, target in (f.name.split("__") for f in DATA.glob("*__*")):
        ends |= {f"rev_{name}": (target, source), name: (source, target)}
    names = {"fc.weight": ["lin_src.weight", "lin_dst.weight"], "attn_l": ["att_src"]}
    names |= {"attn_r": ["att_dst"], "bias": ["bias"]}
    saved = torch.load(file, weights_only=True)["model_state_dict"]
    state = {f"lin.{part}": saved[f"model.linear.{part}"] for part in ("weight", "bias")}
    for key in [key for key in saved if key.startswith("layers.")]:
        _, layer, _, name, part = key.split(".", 4)
        prefix = f"convs.{layer}.convs.<{ends[name][0]}___{name}___{ends[name][1]}>"
        state |= {f"{prefix}.{theirs}": saved[key] for theirs in names[part]}
    torch.save({"model_state_dict": state}, file)


@pytest.mark.parametrize("backend", ["fused", "pyg"])
@pytest.mark.slow
def test_awkward_but_sound_files_give_the_clean_answers(clean_log, backend, monkeypatch):
    """No headers, last nodes with no edges, older key names and a read-only folder."""
    monkeypatch.setenv("RGAT_BENCH_CACHE", str(Path("cache").resolve()))
    for file in (DATA / "paper/node_feat.npy", DATA / "paper/node_label_2K.npy"):
        np.load(file).tofile(file)
    rows = np.load(DATA / "fos/node_feat.npy")
    np.save(DATA / "fos/node_feat.npy", np.vstack([rows, rows[:3]]))
    with_older_pyg_names("data/RGAT.pt")
    before = {path: path.stat().st_mtime_ns for path in Path("data").rglob("*")}
    for path in before:
        path.chmod(0o555)
    assert main([*RUN, "--accuracy", f"--backend={backend}"]) == 0
    assert LOG.read_text() == clean_log
    assert {path: path.stat().st_mtime_ns for path in Path("data").rglob("*")} == before
    assert list(Path("cache").rglob("sources.npy"))


def test_pyg_without_its_extensions_runs_on_our_sampler_and_says_what_its_own_needs(capsys):
    if find_spec("pyg_lib") or find_spec("torch_sparse"):
        pytest.skip("PyG has an extension here")
    assert main([*RUN, "--backend=pyg", "--count=10"]) == 0
    assert main([*RUN, "--sampler=pyg"]) == 2
    assert "needs pyg-lib or torch-sparse" in capsys.readouterr().err


def test_no_checkpoint_is_refused_before_the_graph_loads(capsys):
    cut_short(DATA / "paper__topic__fos/edge_index.npy")
    assert main(RUN[:1]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "--model-path, or --random-weights" in line


def cut_short(file):
    os.truncate(file, file.stat().st_size - 40)


def cut_between_headerless_rows(file):
    np.load(file)[:100].tofile(file)


def pickle_an_object(file):
    torch.save({"model_state_dict": {}, "extra": MakesAFolder()}, file)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("author/node_feat.npy", cut_short, "has {cut:,} bytes and needs {whole:,}"),
        ("author/node_feat.npy", cut_between_headerless_rows, "truncated, at 100 rows"),
        ("paper__topic__fos/edge_index.npy", cut_short, "{cut:,} bytes and needs {whole:,}"),
        ("paper__topic__fos/edge_index.npy", lambda f: np.save(f, [[0, 10**6]]), "fos 1000000"),
        ("val_idx.pt", lambda f: torch.save(torch.tensor([-7]), f), "paper -7"),
        ("paper/node_label_2K.npy", lambda f: np.save(f, np.full(2000, 3e3)), "label 3000"),
        ("val_idx.pt", pickle_an_object, "other than tensors"),
        ("../../RGAT.pt", pickle_an_object, "other than tensors"),
    ],
)
def test_a_damaged_file_is_refused_by_name(name, damage, message, capsys):
    whole = (DATA / name).stat().st_size
    damage(DATA / name)
    assert main([*RUN, "--quick"]) == 2
    error = capsys.readouterr().err
    assert Path(name).name in error
    assert message.format(whole=whole, cut=whole - 40) in error
    assert not {"executed", "output"} & {path.name for path in Path().iterdir()}


@pytest.mark.parametrize("command", [["prepare"], ["store", "publish", "a"]])
def test_too_little_disk_or_shared_memory_says_how_much_is_needed(command, monkeypatch, capsys):
    monkeypatch.setenv("RGAT_BENCH_SHM", str(Path("shm").resolve()))
    if "store" in command:
        assert main(["prepare", RUN[0]]) == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    assert main([*command, RUN[0]]) == 2
    assert re.search(r"needs [\d.]+ .B and .* has 1.0 kB free", capsys.readouterr().err)


def test_a_truncated_label_file_makes_no_split(capsys):
    np.load(file := DATA / "paper/node_label_2K.npy")[:1024].tofile(file)
    assert main(["split", "--path=data", "--dataset-size=tiny", "--output=split"]) == 2
    assert "has 1,024: one of them is truncated" in capsys.readouterr().err
    assert not Path("split").exists()


def test_one_datasets_prepared_store_is_not_given_up_to_another(igbh, capsys):
    assert main(["prepare", RUN[0], "--prepared=store"]) == 0
    before = set(Path("store").rglob("*.npy"))
    assert main(["prepare", f"--dataset-path={igbh}", "--prepared=store"]) == 2
    assert f"is the prepared store of {DATA.resolve()}" in capsys.readouterr().err
    assert set(Path("store").rglob("*.npy")) == before
    Path("data").rename("moved")
    assert main(["prepare", f"--dataset-path={igbh}", "--prepared=store"]) == 0


def test_a_download_does_not_pass_off_a_generated_graph(capsys):
    assert main(["download", "tiny", "--output=data", "--mirrors=http://127.0.0.1:1"]) == 2
    assert "holds a generated graph" in capsys.readouterr().err


def test_a_log_is_scored_again_with_the_labels_of_its_run(capsys):
    np.save(DATA / "paper/node_label_19.npy", np.zeros(2000, np.float32))
    assert main([*RUN[::2], "--backend=null", "--num-classes=19", "--accuracy"]) == 0
    first = Path("output/accuracy.txt").read_text()
    assert main(["accuracy", RUN[0], f"--mlperf-accuracy-file={LOG}"]) == 0
    assert Path("output/accuracy.txt").read_text() == first
    assert main(["check", "output"]) == 3
    assert capsys.readouterr().out.splitlines()[-1].startswith("It FAILS ")


@pytest.mark.slow
def test_a_repeated_seed_and_a_class_above_255_are_right_in_the_log_and_the_score(clean_log):
    papers = torch.load(DATA / "val_idx.pt")
    torch.save(papers.repeat_interleave(2), DATA / "val_idx.pt")
    np.save(DATA / "paper/node_label_2K.npy", np.load(DATA / "paper/node_label_2K.npy") + 300)
    state = torch.load("data/RGAT.pt", weights_only=True)["model_state_dict"]
    state |= {key: tensor.roll(300, 0) for key, tensor in state.items() if "linear" in key}
    torch.save({"model_state_dict": state}, "data/RGAT.pt")
    assert main([*RUN, "--accuracy"]) == 0

    Path("clean.json").write_text(clean_log)
    clean, twice = (c[i.argsort()] for i, c in map(read_answers, [Path("clean.json"), LOG]))
    assert twice.tolist() == (clean.repeat(2) + 300).tolist()
    labels = np.load(DATA / "paper/node_label_2K.npy")[papers]
    assert results()["accuracy_results"]["good"] == 2 * (labels == clean + 300).sum() > 200


@pytest.mark.slow
def test_an_untidy_user_conf_and_a_stray_audit_config_are_honoured_with_notices(capsys):
    lines = [
        "\ufeffrgat.Ofline.target_qps = 9",
        "*.*.min_samples = 1",
        "*.*.min_duration\t=0 # none",
    ]
    Path("user.conf").write_text("\r\n".join([*lines, "*.*.min_query_count=400"]), newline="")
    Path("audit.config").write_text("rgat.*.accuracy_log_sampling_target = 10")
    assert main([*RUN, "--backend=null"]) == 0
    error = capsys.readouterr().err
    assert re.search(r"line 1: .* nearest is 'Offline'\n.*line 2: .* nearest is '\w+'", error)
    assert "audit.config" in error
    assert results()["loadgen"]["samples_per_query"] == 400
    assert results()["loadgen"]["accuracy_log_sampling_target"] == 10
    assert results()["audit"] == ["*.*.accuracy_log_sampling_target = 10"]
    untidy = results()["loadgen"]
    Path("user.conf").write_text("*.*.min_duration = 0\n*.*.min_query_count = 400\n")
    assert main([*RUN, "--backend=null"]) == 0
    assert results()["loadgen"] == untidy


@pytest.mark.slow
def test_two_runs_in_one_process_have_the_full_rules_and_keep_their_own_logs():
    logs = []
    for _ in range(2):
        assert main([*RUN, "--backend=null", "--qps=1"]) == 3
        used = results()["loadgen"]
        assert (used["min_duration_ms"], used["min_sample_count"]) == (600_000, 788_379)
        logs.append({file.name: file.read_bytes() for file in Path("output").glob("*.*")})
    (earlier,) = Path("output/previous").iterdir()
    assert {file.name: file.read_bytes() for file in earlier.iterdir()} == logs[0] != logs[1]


@pytest.mark.slow
def test_a_slow_backend_is_told_at_the_start_how_long_the_official_count_takes():
    command = [*PROGRAM, *RUN, "--backend=tests.plugins:Steady", "--max-batchsize=10", "--qps=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as program:
        notice = next(line for line in program.stderr if line.startswith("Expect"))
        program.terminate()
    assert "take about 2:" in notice  # 78,840 batches of 0.1 s


@pytest.mark.slow
def test_a_fast_backend_with_no_target_runs_long_enough():
    assert main([*RUN, "--backend=null", "--time=0.5"]) == 0
    assert (results()["valid"], results()["loadgen"]["min_duration_ms"]) == (True, 500)


@pytest.mark.parametrize(
    ("damage", "status", "message"),
    [
        (lambda text: "", 2, "is empty"),
        (lambda text: text[:900], 2, "is cut off"),
        (lambda text: f"{text[:900]}\n\n...\n\n{text[-900:]}", 2, "truncated for submission"),
        (lambda text: json.dumps(json.loads(text)[:9]), 3, "partial (9 of 200)"),
    ],
)
def test_an_incomplete_log_never_passes(clean_log, damage, status, message, capsys):
    Path("log.json").write_text(damage(clean_log))
    assert main(["accuracy", RUN[0], "--mlperf-accuracy-file=log.json"]) == status
    assert message in "".join(capsys.readouterr())
    assert all(file.read_text().startswith(message) for file in Path().glob("accuracy.txt"))


def test_a_partial_accuracy_run_does_not_pass_and_is_reported_as_partial():
    assert main([*RUN, "--backend=null", "--accuracy", "--count=9"]) == 3
    assert main(["report", "output"]) == 0
    assert "of 9), a PARTIAL score" in Path("output/report/report.md").read_text()


def test_either_name_of_a_size_agrees_with_dataset_size(clean_log):
    Path("data/tiny").rename("data/full")
    Path("log.json").write_text(clean_log)
    command = ["accuracy", RUN[0], "--mlperf-accuracy-file=log.json", "--dataset=igbh"]
    assert main([*command, "--dataset-size=full"]) == 0
    assert main([*command, "--dataset-size=tiny"]) == 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max-batchsize=1048577", "1048576"),
        ("--workers=1025", "1024"),
        ("--fanouts=1000001,1,1", "1000000"),
        ("--fanouts=1" + ",1" * 128, "at most 128"),
        ("--count=999999999999", "samples would need"),
        ("--scenario=SingleStream --max-latency=1e-8", "samples would need"),
        ("--user-conf=/dev/zero", "larger than 1 MB"),
        ("--pack-seeds=4", "needs --backend static or poptorch"),
        ("--sampler=pyg --backend=fused", "needs --backend pyg"),
    ],
)
def test_what_is_beyond_a_limit_or_a_backend_is_refused(flag, message, capsys):
    assert main([*RUN, *flag.split()]) == 2
    assert message in capsys.readouterr().err
