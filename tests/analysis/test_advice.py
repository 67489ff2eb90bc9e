"""`doctor` ends with commands that suit the machine, and says what to change first."""

import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from rgat_bench.analysis import advice
from rgat_bench.analysis.advice import CHANGE_FIRST, Advice, Folders
from rgat_bench.cli.commands import RUN, SUBCOMMANDS
from rgat_bench.cli.main import main
from rgat_bench.host import numa
from rgat_bench.runtime.flags import Parser
from tests.machines import CONTAINER, EIGHT_GPUS, EPYC, GRAVITON, WITH_CXL, XEON, stand_in

ALL = ["fp32", "bf16", "int8"]
READY = {"shm": ",size=2000g,huge=within_size"}
STORE_RUN = "rgat-bench --store igbh --model-path igbh/RGAT.pt --device cpu --dtype"


@pytest.fixture
def advise(monkeypatch):
    """Returns what to change first, the names of the commands, and the run's command."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**13))
    monkeypatch.setattr(numa, "obstacle", lambda: None)

    def advise(machine, fast=ALL, cache="cache"):
        folders = Folders(Path("igbh"), None, None, Path(cache))
        checks = Advice(stand_in(monkeypatch, **machine), fast, "gpus" in machine, folders).checks()
        commands = [check.detail for check in checks if check.name != CHANGE_FIRST]
        for _, *words in map(shlex.split, commands):
            command = RUN if words[0].startswith("-") else SUBCOMMANDS[words.pop(0)]
            command.settings.of(Parser("", command.settings).options(words))
        return [check.detail for check in checks if check.name == CHANGE_FIRST], commands

    return advise


@pytest.mark.parametrize("machine", [XEON, EPYC, WITH_CXL], ids=["Xeon", "EPYC", "CXL"])
def test_several_nodes_get_int8_from_a_shared_store_on_workers(advise, machine):
    changes, commands = advise(machine | READY)
    assert not changes
    assert [command.split()[1] for command in commands] == [
        *("download", "download", "prepare", "store", "--store", "submit")
    ]
    assert "--feature-dtype int8" in commands[3]
    assert commands[4] == f"{STORE_RUN} int8 --workers auto"


def test_a_graviton_gets_one_process_and_a_larger_dev_shm(advise):
    (change,), commands = advise(GRAVITON)
    assert "sudo mount -o remount,size=646G,huge=within_size /dev/shm" in change
    assert commands[4] == f"{STORE_RUN} int8"


@pytest.mark.parametrize(("gigabytes", "rows"), [(4096, "fp32"), (1536, "bf16"), (768, "int8")])
def test_a_cpu_that_is_fast_only_in_fp32_keeps_the_widest_rows_that_fit(advise, gigabytes, rows):
    _, commands = advise({"nodes": [(0, 8, gigabytes)]}, fast=["fp32"])
    assert commands[3].endswith(f"--feature-dtype {rows}")
    assert commands[4] == f"{STORE_RUN} fp32"


def test_eight_gpus_get_a_worker_each_and_sharded_rows(advise):
    changes, commands = advise(EIGHT_GPUS)
    assert not changes
    assert commands[3].endswith(
        "--feature-dtype int8 --model-path igbh/RGAT.pt --device cuda --dtype fp16 "
        "--workers auto --shard-features --max-batchsize 8192"
    )


def test_a_small_container_is_told_of_its_memory_and_reads_small_batches_from_disk(advise):
    (change,), commands = advise(CONTAINER)
    assert change.startswith("get 694 GB of memory; with 68.7 GB")
    assert commands[3].endswith("--device cpu --dtype int8 --max-batchsize 256")


def test_huge_pages_that_are_off_and_forbidden_policies_have_their_remedies(advise, monkeypatch):
    monkeypatch.setattr(numa, "obstacle", lambda: numa.FORBIDDEN)
    (pages, policies), _ = advise(XEON | READY | {"huge": "always madvise [never]"})
    assert "echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled" in pages
    assert "--cap-add SYS_NICE" in policies


def test_the_store_goes_beside_the_dataset_if_the_caches_disk_is_small(advise, monkeypatch):
    monkeypatch.setattr(advice, "_disk_of", lambda path: path.name == "cache")
    monkeypatch.setattr(
        advice, "free_disk", lambda path: 10**10 if path.name == "cache" else 10**12
    )
    (change,), commands = advise(XEON | READY)
    assert "--prepared igbh/prepared" in commands[2]
    assert change == "put igbh on a disk with 3.0 TB free; it has 1.0 TB"


def test_doctor_prints_the_commands_last_and_skips_what_is_downloaded(monkeypatch, capsys):
    stand_in(monkeypatch, **XEON)
    Path("igbh/full/processed").mkdir(parents=True)
    main(["doctor", "--device", "cpu"])
    findings, commands = capsys.readouterr().out.split("For IGBH-full on this machine, run:\n")
    assert "256 cores, 512 threads, 2 sockets" in findings
    assert commands.startswith("  rgat-bench download checkpoint --output igbh\n")
    assert commands.endswith("--workers auto --submitter YOUR_ORGANISATION\n")
