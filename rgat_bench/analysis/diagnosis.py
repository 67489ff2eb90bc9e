"""Finds what would stop a run, without preparing or changing anything."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from rich.filesize import decimal

from rgat_bench.analysis.advice import Advice, Folders, free_disk, nearest_existing
from rgat_bench.backends.fused.cpu.instruction_sets import fast_dtypes
from rgat_bench.backends.registry import find_backend, known_backends
from rgat_bench.datasets.generated.recipe import Footprint
from rgat_bench.datasets.opening import open_dataset
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.errors import InputError
from rgat_bench.files.disk import md5_of
from rgat_bench.files.folders import cache_folder
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.prepared_dataset import PreparedDataset
from rgat_bench.graph.stores.prepared import PreparedStore, StorePart, space_for
from rgat_bench.harness.official import CHECKPOINT_MD5, SAMPLES, SECONDS, is_official
from rgat_bench.host.devices import choose_device, is_gpu, require_numbered_gpu
from rgat_bench.host.hardware import describe_system, ecc_check
from rgat_bench.host.machine import Machine
from rgat_bench.host.versions import version_checks
from rgat_bench.models.checkpoint import checkpoint_file, load_checkpoint
from rgat_bench.models.registry import find_model
from rgat_bench.records.results import Check, counted

_LAYOUT_FACTS = {
    "numa_nodes": "NUMA nodes",
    "caches": "caches",
    "huge_pages": "huge pages",
    "shared_memory": "/dev/shm",
    "gpu_numa_nodes": "the GPUs' NUMA nodes",
}


def diagnose(data: DataSettings, model_path: Path | None, device: str | None) -> list[Check]:
    machine = Machine.read()
    path = data.dataset_path
    folder = path if path and not path.is_file() else Path("igbh")
    folders = Folders(
        folder, model_path and checkpoint_file(model_path), data.prepared, cache_folder()
    )
    advice = Advice(machine, fast_dtypes(), is_gpu(device or choose_device(None)), folders)
    return [
        *_machine(machine, device),
        *_backends(),
        *_inputs(data, model_path),
        *_full_run(data, machine),
        *advice.checks(),
    ]


def _machine(machine: Machine, device: str | None) -> Iterator[Check]:
    try:
        require_numbered_gpu(choose_device(device))
    except InputError as error:
        yield Check("device", False, str(error))
    facts = describe_system(choose_device(None))
    sizes = (len(machine.cores), "core"), (machine.threads, "thread"), (machine.sockets, "socket")
    counts = ", ".join(counted(*size) for size in sizes)
    yield Check("CPU", True, f"{facts['cpu']}, {counts}; fast in {', '.join(fast_dtypes())}")
    for name, title in _LAYOUT_FACTS.items():
        if name in facts:
            yield Check(title, None, facts[name])
    if "gpu" not in facts:
        yield Check("GPU", None, "torch finds none")
    else:
        triton = bool(find_spec("triton"))
        yield Check(
            "GPU", triton, facts["gpu"] + ("" if triton else "; fused needs `pip install triton`")
        )
    yield ecc_check()
    yield Check("LoadGen", True, facts["mlcommons-loadgen"])
    yield from version_checks()


def _backends() -> Iterator[Check]:
    for name in known_backends():
        try:
            find_backend(name)
            if name == "poptorch" and not find_spec("poptorch"):
                raise InputError("this Python has no PopTorch; --ipu-python names one that has")
            yield Check(f"backend {name}", True, "loads")
        except InputError as error:
            yield Check(f"backend {name}", None, str(error))


def _inputs(settings: DataSettings, model_path: Path | None) -> Iterator[Check]:
    checkpoint = None
    if file := model_path and checkpoint_file(model_path):
        try:
            shape = (checkpoint := load_checkpoint(file)).shape
            whose = (
                "MLCommons' RGAT.pt" if md5_of(file) == CHECKPOINT_MD5 else "not the official one"
            )
            yield Check("checkpoint", True, f"{shape.layers} layers of {shape.hidden}, {whose}")
        except InputError as error:
            yield Check("checkpoint", False, str(error))
    if not settings.names_data:
        yield Check("dataset", None, "give --dataset-path to check one")
        return
    try:
        if checkpoint:
            self_loops = find_model(checkpoint.model_name).needs_self_loops
            dataset = open_dataset(settings, checkpoint.shape.classes, self_loops)
        else:
            dataset = open_dataset(settings)
        yield from _dataset(dataset)
        if checkpoint:
            checkpoint.model_for(dataset.schema, dataset.task.class_count)
    except InputError as error:
        yield Check("dataset", False, str(error))


def _dataset(dataset: Dataset) -> Iterator[Check]:
    kind = "MLPerf's" if is_official(dataset) else "not MLPerf's IGBH-full"
    sizes = (
        f"{len(dataset.task.labels):,} nodes to classify, {len(dataset.task.query_nodes):,} samples"
    )
    yield Check("dataset", True, f"{sizes}; {kind}")
    if isinstance(dataset, PreparedDataset):
        yield _prepared_store(dataset.store, dataset.parts())
    else:
        dataset.verify()


def _prepared_store(store: PreparedStore, parts: list[StorePart]) -> Check:
    name = "prepared store"
    folder = store.folder
    if damaged := ", ".join(part.name for part in store.damaged(parts)):
        return Check(name, False, f"damage in {damaged}, in {folder}; `prepare` rebuilds that")
    if missing := store.missing(parts):
        needed = space_for(missing)
        free = free_disk(folder)
        sizes = f"{decimal(needed)} of {decimal(free)}"
        detail = f"`prepare` will check each edge, and needs {sizes} in {folder}"
        return Check(name, None if needed <= free else False, detail)
    if caveat := store.lacks_checksums(parts):
        return Check(name, None, caveat)
    return Check(name, True, f"up to date and verified, in {folder}")


def _full_run(settings: DataSettings, machine: Machine) -> Iterator[Check]:
    full = Footprint()
    yield Check("disk for IGBH-full", None, _disk_needs(settings, full))
    memory = machine.memory_bytes
    needs = {name: full.memory_bytes(name) for name in ("fp32", "bf16", "int8")}
    fitting = next((name for name, needed in needs.items() if needed < memory), None)
    verdict = f"--feature-dtype {fitting} fits" if fitting else "runs will read rows from disk"
    sizes = ", ".join(f"{needed / 1e9:,.0f} GB in {name}" for name, needed in needs.items())
    yield Check("memory for IGBH-full", None, f"{sizes}; with {decimal(memory)}, {verdict}")
    slowest = f"below {SAMPLES / SECONDS:,.0f} samples/s, the sample count sets the duration"
    yield Check("a full run", None, f"{SAMPLES:,} samples and {SECONDS} s at least; {slowest}")


def _disk_needs(settings: DataSettings, full: Footprint) -> str:
    data = nearest_existing(settings.dataset_path or Path.cwd())
    store = nearest_existing(settings.prepared or cache_folder())
    files = full.download_bytes
    prepared = full.store_bytes(settings.feature_dtype or "fp32")
    for_files = f"{decimal(files)} for the files"
    for_store = f"{prepared / 1e9:.0f} GB to prepare"
    if data.stat().st_dev == store.stat().st_dev:
        total = f"{decimal(files + prepared)} in all, on one disk"
        return f"{for_files} and {for_store}: {total} ({decimal(free_disk(data))} free)"
    return (
        f"{for_files} ({decimal(free_disk(data))} free in {data}), and "
        f"{for_store} ({decimal(free_disk(store))} free in {store})"
    )
