"""Chooses what each command's help shows. The flags themselves come from its settings."""

from typing import NamedTuple


class Usage(NamedTuple):
    examples: tuple[str, ...]
    """Each is what follows the command's name."""
    usual: str = ""
    """Names the options that `--help` shows. If it names none, `--help` shows them all."""
    unused: str = ""
    """Names the options of a shared group that the command refuses or ignores."""


_IGBH = "--dataset-path igbh --model-path RGAT.pt"
_OWN = "--dataset-path graph.pt --model-name my_models:make --model-path state.pt"
_INPUTS = "dataset dataset_path model_name model_path"
_WORKLOAD = f"{_INPUTS} random_weights device backend dtype output"

USAGES = {
    "run": Usage(
        ("", f"{_IGBH} --scenario Server --quick", f"{_OWN} --accuracy"),
        usual="scenario quick accuracy dataset dataset_path model_name model_path device backend "
        "dtype output",
    ),
    "predict": Usage(
        (
            f"{_OWN} --output classes.parquet",
            f"{_OWN} --pairs pairs.csv --output scores.csv",
            f"{_OWN} --recommend 10 --output best.parquet",
        ),
        usual=f"{_INPUTS} output nodes id_attribute layer top_k pairs link recommend device dtype",
        unused="response_thread",
    ),
    "serve": Usage(
        (f"{_OWN} --port 8000",),
        usual=f"{_INPUTS} host port name state max_batchsize id_attribute layer link device dtype",
        unused="nodes recommend response_thread",
    ),
    "accuracy": Usage(
        ("--dataset-path igbh --mlperf-accuracy-file output/mlperf_log_accuracy.json",),
        usual="mlperf_accuracy_file output_file dataset dataset_path node_type nodes metric",
    ),
    "generate": Usage(("--output graph", "--output big --shape full --papers 30000000")),
    "train": Usage(
        ("--dataset cora --dataset-path cora --model-name gcn --output gcn.pt",),
        usual="dataset dataset_path model_name output hidden fanouts epochs batch_size "
        "learning_rate device",
        unused="metric",
    ),
    "download": Usage(("tiny --output igbh", "checkpoint --output .")),
    "split": Usage(("--path igbh --calibration",)),
    "prepare": Usage(
        ("--dataset igbh-dgl --dataset-path igbh",),
        unused="in_memory store metric",
    ),
    "store": Usage(
        ("publish igbh --dataset igbh-dgl --dataset-path igbh", "list", "drop igbh"),
        usual="action name dataset dataset_path feature_dtype model_name",
        unused="metric",
    ),
    "doctor": Usage((f"--dataset igbh-dgl {_IGBH}",), unused="metric"),
    "forecast": Usage(("", "--dtype int8 --feature-dtype int8 --disk /data")),
    "verify": Usage(
        (f"{_IGBH} --backend fused --dtype bf16",),
        usual=f"{_WORKLOAD} tolerance",
        unused="response_thread",
    ),
    "compare": Usage(
        (f'{_IGBH} --base="--dtype fp32" --new="--dtype int8"',),
        usual=f"{_WORKLOAD} base new scenario budget",
    ),
    "bench": Usage(
        (
            f"{_IGBH} --dtypes fp32,int8 --threads 1,2",
            f"{_IGBH} --backends fused --scenario Server --max-latency 0.05",
        ),
        usual=f"{_INPUTS} random_weights device output backends dtypes threads batch_sizes "
        "scenario max_latency",
    ),
    "tune": Usage((f"{_IGBH} --dtype bf16",), usual=f"{_WORKLOAD} budget memory_limit"),
    "compliance": Usage((f"{_IGBH} --tests TEST01",), usual=f"{_WORKLOAD} tests scenario quick"),
    "submit": Usage(
        (
            "--quick --division open --submitter Example",
            f"--dataset igbh-dgl {_IGBH} --submitter Example",
        ),
        usual=f"{_WORKLOAD} submitter division system system_json scenario quick",
    ),
    "check": Usage(("output",)),
    "report": Usage(("before after output/compare",)),
}
