import json
import re
from pathlib import Path

import pytest

from rgat_bench import IGBH, compliance
from rgat_bench.cli.main import main
from tests.support import flags

OUTPUT = Path("output/compliance")
LOG, DETAIL = "mlperf_log_accuracy.json", "performance/run_1/mlperf_log_detail.txt"
CHEAT = {"backend": "tests.plugins:CutsCornersUnderLoad", "max_batchsize": 20, "count": 3000}


def verdicts(**options):
    return {check.name: check.passed for check in compliance(**options)}


def text(name):
    return (OUTPUT / name).read_text()


def answers(name):
    return [(entry["qsl_idx"], entry["data"]) for entry in json.loads(text(name))]


@pytest.mark.slow
def test_an_honest_backend_passes_both_tests(small):
    found = verdicts(**small, backend="tests.plugins:Steady", max_batchsize=20, count=300)
    assert found == {
        "TEST01 performance": True,
        "TEST01 accuracy": True,
        "TEST04 performance": True,
    }
    for file in (
        "TEST01/verify_accuracy",
        "TEST01/verify_performance",
        "TEST04/verify_performance",
    ):
        assert text(f"{file}.txt").endswith("\nTEST PASS\n")
    assert '"effective_accuracy_log_sampling_target", "value": 4096' in text(f"TEST01/{DETAIL}")
    assert '"effective_performance_issue_same", "value": true' in text(f"TEST04/{DETAIL}")
    assert "Audit" not in text(DETAIL)


@pytest.mark.slow
def test_disjoint_fp32_needs_no_fallback_and_a_stray_audit_config_is_ignored(small):
    Path("audit.config").write_text("*.*.mode = 2\n*.*.performance_issue_same = 1")
    options = {"sampling": "disjoint", "max_batchsize": 64, "count": 500, "device": "cpu"}
    assert verdicts(**small, **options, tests="TEST01")["TEST01 accuracy"]
    assert len({index for index, _ in answers(f"TEST01/accuracy/{LOG}")}) > 100
    assert {file.name for file in (OUTPUT / "TEST01/accuracy").iterdir()} == {LOG, "accuracy.txt"}


@pytest.mark.slow
def test_a_backend_that_answers_differently_under_load_is_caught(small):
    assert verdicts(**small, **CHEAT, tests="TEST01")["TEST01 accuracy"] is False
    plain, audited = dict(answers(f"accuracy/{LOG}")), answers(f"TEST01/accuracy/{LOG}")
    differing = sum(plain[index] != data for index, data in audited)
    assert f"num_perf_log_data_mismatch = {differing}\n" in text("TEST01/verify_accuracy.txt")
    assert text("TEST01/verify_accuracy.txt").endswith("\nTEST FAIL\n")

    dataset, first = IGBH(small["dataset_path"]), dict(reversed(audited))
    labels = dataset.task.labels_of(dataset.task.query_nodes)
    for name, given in (("baseline", plain), ("compliance", first)):
        good = sum(int.from_bytes(bytes.fromhex(given[i]), "little") == labels[i] for i in first)
        assert f"good={good}, total={len(first)}\n" in text(f"TEST01/accuracy/{name}_accuracy.txt")


@pytest.mark.slow
def test_a_backend_that_caches_is_caught(small):
    options = {"backend": "tests.plugins:Caches", "max_batchsize": 20, "count": 200}
    assert verdicts(**small, **options, tests="TEST04") == {"TEST04 performance": False}
    assert text("TEST04/verify_performance.txt").endswith("\nTEST FAIL\n")


@pytest.mark.slow
def test_a_stream_is_compared_by_its_latency(small):
    options = {"backend": "tests.plugins:Sleepy", "scenario": "SingleStream", "count": 70}
    (check,) = compliance(**small, **options, tests="TEST04")
    assert re.match(r"[\d.]+ ms against [\d.]+ ms", check.detail)


def test_an_invalid_plain_run_stops_the_tests(small, capsys):
    assert main(["compliance", *flags(small), "--backend=null", "--qps=10", "--time=5"]) == 3
    assert re.fullmatch(r"FAIL  performance: INVALID.*\n", capsys.readouterr().out)


@pytest.mark.slow
def test_a_disturbed_plain_run_is_made_again(small):
    options = small | {"backend": "tests.plugins:DisturbedAtFirst", "count": 100}
    options |= {"max_batchsize": 10, "tests": "TEST01"}
    assert not verdicts(**options)["TEST01 performance"]
    assert verdicts(**options)["TEST01 performance"]


@pytest.mark.parametrize("options", [CHEAT, {"sampling": "disjoint", "count": 500}])
def test_mlcommons_scripts_give_the_same_verdicts(mlcommons, small, options):
    compliance(**small, **options, tests="TEST01")
    runs = OUTPUT.resolve()
    for script, plain, audited in [
        ("verify_accuracy", f"accuracy/{LOG}", f"TEST01/accuracy/{LOG}"),
        ("verify_performance", DETAIL, f"TEST01/{DETAIL}"),
    ]:
        done = mlcommons(
            "compliance/TEST01", f"{script}.py", "-r", runs / plain, "-t", runs / audited
        )
        ours = text(f"TEST01/{script}.txt").splitlines()
        assert ours[-1] in done.stdout
        # Their script counts a sample that differs again and again only once.
        assert all(line in done.stdout for line in ours[1:] if "perf_log_data" not in line)


@pytest.mark.slow
def test_only_the_required_test_decides_unless_others_are_named(small):
    options = small | {"backend": "tests.plugins:SteadyUnlessRepeated", "max_batchsize": 20}
    command = ["compliance", *flags(options), "--count=200", "--scenario=offline"]
    assert main(command) == 0
    assert text("TEST04/verify_performance.txt").endswith("\nTEST FAIL\n")
    assert main([*command, "--tests=test04"]) == 3
