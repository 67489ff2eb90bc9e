import os
import re
from pathlib import Path

import pytest

from rgat_bench import doctor, prepare
from rgat_bench.cli.main import main


def findings(**options):
    return {check.name: check for check in doctor(**options)}


def test_says_whether_the_store_is_prepared_and_prepares_nothing(small):
    checks = findings(**small, prepared="store")
    assert not [check for check in checks.values() if check.passed is False]
    assert "not the official one" in checks["checkpoint"].detail
    assert checks["prepared store"].passed is checks["backend poptorch"].passed is None
    assert not Path("store").exists()
    prepare(dataset_path=small["dataset_path"], prepared="store")
    assert findings(**small, prepared="store")["prepared store"].passed


def test_reports_every_fault_at_once_and_exits_with_3(igbh_copy, capsys):
    os.truncate(igbh_copy / "author/node_feat.npy", 500)
    assert main(["doctor", "--dataset-path", "copy", "--model-path", "missing.pt"]) == 3
    checkpoint, dataset = (line for line in capsys.readouterr().out.split("\n") if "FAIL" in line)
    assert "missing.pt" in checkpoint
    assert "author/node_feat.npy is truncated" in dataset


def test_the_disk_for_igbh_full_counts_the_converted_features_where_they_go(small):
    def gigabytes(**options):
        detail = findings(**small, **options)["disk for IGBH-full"].detail
        return int(re.search(r"(\d+) GB to prepare", detail)[1])

    rows = 547_306_935  # in IGBH-full, each of 1,024 bytes and a scale
    assert gigabytes(feature_dtype="int8") - gigabytes() == pytest.approx(rows * 1028e-9, abs=2)
    assert "in all, on one disk" in findings(**small, prepared="here")["disk for IGBH-full"].detail


def test_it_takes_a_runs_device():
    assert main(["doctor", "--device", "cpu"]) == 0
    assert findings(device="cuda:99")["device"].passed is False
