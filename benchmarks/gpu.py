"""Measures the GPU's figures in docs/performance.md. `make gpu` runs each step in turn."""

import argparse
import shutil
from pathlib import Path

import psutil
import torch

import rgat_bench
from rgat_bench.analysis.trials import own_trial, quietly, scratch_run

_MIN_PAPERS = 10_000_000
# For a batch of 8,192: what a card needs whatever the graph, and what each paper adds.
_FIXED_GPU_BYTES, _GPU_BYTES_PER_PAPER, _DISK_BYTES_PER_PAPER = 32e9, 3_400, 2_800
_SECONDS = 4
_STOCK = {"dtype": "fp16", "feature_dtype": "int8"}
_NEW = {"backend": "fused", "autotune": True, "response_thread": True}
_SETUPS = {
    "fused fp16": _STOCK | {"backend": "fused"},
    "fused fp16, tuned": _STOCK | _NEW,
    "fused int8, tuned": _NEW | {"dtype": "int8", "feature_dtype": "int8"},
    "fused fp8, tuned": _NEW | {"dtype": "fp8"},  # its rows are converted as they are placed
    "pyg, GPU sampler": _STOCK | {"backend": "pyg", "sampler": "gpu"},
    "pyg": _STOCK | {"backend": "pyg"},
    "static": _STOCK | {"backend": "static"},
}


def graph(arguments: argparse.Namespace) -> None:
    folder = arguments.folder / "graph"
    if not folder.exists():
        papers = arguments.papers or _papers_that_fit(arguments.folder)
        print(f"Generating {papers:,} papers.", flush=True)
        rgat_bench.generate(
            folder, shape="full", papers=papers, feature_dtype="int8", parallel=True
        )
    rgat_bench.prepare(folder)


def speed(arguments: argparse.Namespace) -> None:
    """Prints each line as it is measured, and goes on past a setup that fails."""
    run = {"dataset_path": arguments.folder / "graph", "random_weights": True, "time": _SECONDS}
    run |= {"device": arguments.device, "max_batchsize": arguments.batch, "draws": "fresh"}
    for name, setup in _SETUPS.items():
        try:
            performance, result = own_trial(**run, **setup)
        except (rgat_bench.InputError, rgat_bench.RunError) as error:
            print(f"{name}: {error}", flush=True)
            continue
        print(f"{name}: {performance.samples_per_second:,.0f} samples/s")
        print(f"  a sample needed {result.work}\n  {result.backend}")
        print(f"  host seconds {result.stage_seconds}\n  GPU seconds {result.gpu_stage_seconds}")
        print(f"  {(result.peak_gpu_memory_bytes or 0) / 1e9:.1f} GB of GPU memory", flush=True)


def accuracy(arguments: argparse.Namespace) -> None:
    """The large graph would take too long to learn, so this trains on a small one."""
    folder, device = arguments.folder / "small", {"device": arguments.device}
    if not folder.exists():
        rgat_bench.generate(folder, scale=0.2, classes=64, validation=5_000)
    if not (model := folder / "RGAT.pt").exists():
        rgat_bench.train(folder, output=model, epochs=3, **device)
    formats = [("fp32", "fp32"), ("fp16", "int8"), ("int8", "int8"), ("fp8", "fp8")]
    for dtype, feature_dtype in formats:
        options = {"dtype": dtype, "feature_dtype": feature_dtype, "accuracy": True} | device
        try:
            with quietly():
                found = scratch_run(
                    dataset_path=folder, model_path=model, **options
                ).accuracy_results
        except rgat_bench.InputError as error:
            found = error
        print(f"{dtype} products, {feature_dtype} rows: {found}", flush=True)


def _papers_that_fit(folder: Path) -> int:
    card = torch.cuda.get_device_properties(0).total_memory
    on_card = (0.9 * card - _FIXED_GPU_BYTES) / _GPU_BYTES_PER_PAPER
    on_host = 0.8 * min(shutil.disk_usage(folder).free, psutil.virtual_memory().available)
    return max(_MIN_PAPERS, int(min(on_card, on_host / _DISK_BYTES_PER_PAPER) // 1e6 * 1e6))


if __name__ == "__main__":
    steps = {step.__name__: step for step in (graph, speed, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--papers", type=int, help="default: as many as fit, from 10 million")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the steps")
    parsed = parser.parse_args()
    parsed.folder.mkdir(parents=True, exist_ok=True)
    steps[parsed.step](parsed)
