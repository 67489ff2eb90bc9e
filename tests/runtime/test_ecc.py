import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rgat_bench.host import hardware
from rgat_bench.submission.system import ecc_fields
from tests.submission.trees import put

TABLE = "E:MEMORY_ARRAY_LOCATION=System Board Or Motherboard\n"


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    monkeypatch.setattr(hardware, "_EDAC", Path("edac"))
    monkeypatch.setattr(hardware, "_UDEV_DMI", Path("dmi"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({}, None),
        ({"edac/mc0/dimm0/dimm_edac_mode": "S4ECD4ED\n"}, "yes"),
        ({"edac/mc0/rank0/dimm_edac_mode": "SECDED\n", "dmi": TABLE}, "yes"),
        ({"edac/mc0/dimm0/dimm_edac_mode": "None\n"}, "no"),
        ({"edac/mc0/dimm0/dimm_edac_mode": "Unknown\n"}, None),
        ({"dmi": f"{TABLE}E:MEMORY_ARRAY_EC_TYPE=Multi-bit ECC\n"}, "yes"),
        ({"dmi": f"{TABLE}E:MEMORY_ARRAY_EC_TYPE=Unknown\n"}, None),
        ({"dmi": TABLE}, "no"),
        ({"dmi": "E:ID_VENDOR=Example\n"}, None),
    ],
)
def test_the_hosts_ecc_is_read_without_root(files, found):
    put(Path(), files)
    assert hardware.describe_system("cpu").get("ecc") == found
    assert hardware.ecc_check().passed is (True if found == "yes" else None)


@pytest.mark.parametrize(
    ("mode", "state"),
    [("Enabled", "on"), ("Disabled", "off"), ("[N/A]", "off"), ("[Unknown Error]", "not detected")],
)
def test_only_the_gpu_in_use_counts(monkeypatch, mode, state):
    listed = SimpleNamespace(stdout=f"GPU-aa, Disabled\nGPU-bb, {mode}\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="bb"))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: listed)
    assert f"{state} in the GPU" in hardware.ecc_check().detail


def test_a_cluster_has_ecc_only_if_every_node_does():
    nodes = [{"ecc": "yes", "gpu_ecc": "yes"}, {"gpu_ecc": "no"}]
    assert list(ecc_fields(nodes, "cuda").values()) == ["Not detected", "no"]
    assert ecc_fields(nodes[:1], "cpu") == {"host_memory_ecc": "yes"}
