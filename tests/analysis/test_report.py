import json
import re
import shutil
from datetime import date
from html.parser import HTMLParser
from pathlib import Path

import pytest

from rgat_bench import report, run
from rgat_bench.analysis.reporting.charts import Lines
from rgat_bench.analysis.reporting.document import Finding, Section, as_html
from rgat_bench.cli.main import main
from rgat_bench.cli.text import summarise
from tests.submission.trees import edit
from tests.support import ROOT
from tests.users import plain_graph, sage


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_gives_the_published_figures(shared):
    assert main(["report", *map(str, sorted((shared / "data/logs").iterdir()))]) == 0
    markdown = Path("output/report/report.md").read_text()
    closed = r"24,121.9 samples/s | 651,230 samples/s (27.0x the speed of intel\_v5.1)"
    assert f"| Result | {closed} | 10.1918 samples/s |" in markdown
    assert re.search(r"\| Accuracy \| 72.578% .* 72.879% .* 76.000% ", markdown)
    assert "not comparable" in markdown
    assert (
        "NVIDIA DGX B200 (8x B200-SXM-180GB, TensorRT)" in Page("output/report/report.html").texts
    )


@pytest.mark.slow
def test_sets_runs_side_by_side_and_users_text_stays_text(small):
    odd = "<script>alert(1) | *a* &amp;"
    first = run(**small, count=100, max_batchsize=50, output="a/run")
    second = run(**small, count=100, max_batchsize=25, output=odd)
    run(**small, accuracy=True, max_batchsize=25, output="b/run")
    page = Page(report(paths=["a/run", odd, "b/run/results.json"]))
    assert "script" not in page.tags
    assert "svg" in page.tags
    assert any(text.endswith(odd) for text in page.texts)
    assert f"{first.performance.samples_per_second:g}" in " ".join(page.texts).replace(",", "")

    markdown = Path("output/report/report.md").read_text()
    assert r"\<script\>alert(1) \| \*a\* \&amp;" in markdown
    ratio = second.performance.samples_per_second / first.performance.samples_per_second
    (shown,) = set(re.findall(r"([\d.]+)x the speed", markdown))  # in the verdict and the table
    assert float(shown) == pytest.approx(max(ratio, 1 / ratio), abs=0.051)
    differing = markdown.partition("## Settings that differ")[2]
    assert r"| max\_batchsize | 50 | 25 | 25 |" in differing
    assert "| sampling |" not in differing
    assert all(f"| {row} |" in markdown for row in ("sample", "Peak memory", "Accuracy", "99.9"))


@pytest.mark.slow
def test_only_valid_runs_of_the_same_work_are_ranked(small):
    timed = small | {"backend": "tests.plugins:Timed", "max_batchsize": 50, "count": 100}
    for name, rate in {"slow-1": 1000, "slow-2": 1100, "quick": 2100}.items():
        run(**timed, seconds=0.002, output=name)
        edit(
            Path(name, "mlperf_log_summary.txt"),
            r"Samples per second: .*",
            f"Samples per second: {rate}",
        )
    run(**timed, seconds=0.001, fanouts="2,2,2", output="shallow")
    assert not run(**timed, seconds=0.001, time=9, qps=1, output="short").valid
    page = report("short", "slow-1", "slow-2", "quick", "shallow")
    first_screen = page.read_text().partition("</header>")[0]
    assert "quick (tests.plugins:Timed on cpu, fp32) is the fastest" in first_screen
    assert ") is INVALID, and is not ranked" in first_screen
    assert date.today().isoformat() in first_screen
    chart = first_screen.partition("<svg")[2]
    assert re.search(r"1,050 \([\d,.]+ to", chart)
    assert not re.search("short|shallow", chart)
    markdown = page.with_suffix(".md").read_text()
    results = re.search(r"\| Result \|(.*)\|", markdown)[1].split("|")
    assert ["2.00x the speed of slow" in cell for cell in results] == [
        False,
        False,
        False,
        True,
        False,
    ]
    differing = re.findall(
        r"^\| (\S+)", markdown.partition("Settings that differ")[2], re.MULTILINE
    )
    assert set(differing) - {"|", "---"} == {"fanouts", "time", "qps", "seconds", r"min\_duration"}


@pytest.mark.slow
def test_server_shows_its_tail_its_bound_and_its_ceilings(small):
    result = run(**small, scenario="Server", qps=300, max_latency=2, time=0.3, device="cpu")
    markdown = report("output").with_suffix(".md").read_text()
    tail = 1e3 * result.performance.latencies["99"]
    assert f"p99 {tail:,.2f} ms against a bound of 2000 ms" in markdown
    assert "(not its capacity)" in markdown
    assert "at an offered" in summarise(result)
    assert re.search(r"Share of its ceilings \| matrix \d+%, memory \d+%", markdown)


def test_the_first_screen_names_the_demo_and_each_verdicts_backend():
    page = report(ROOT / "tests/formats/1/run").read_text()
    assert "DEMO" not in page
    saved = json.loads(
        (Path(shutil.copytree(ROOT / "tests/formats/1/run", "demo")) / "results.json").read_text()
    )
    Path("demo/results.json").write_text(json.dumps(saved | {"demo": True}))
    first_screen = report("demo").read_text().partition("</header>")[0]
    assert "DEMO" in first_screen
    assert f"demo ({saved['runtime']} on cpu" in first_screen


def test_nobody_is_told_that_their_own_graph_cannot_be_submitted():
    result = run(dataset=plain_graph(), model=sage(), device="cpu", count=10)
    assert "submittable" not in summarise(result) + report("output").read_text()
    assert re.search(r"and [\d,]+ operations", summarise(result))


def test_a_charts_labels_stay_literal_text():
    names = ["_first", r"$\frac{$ 速", "</svg><script>"]
    lines = Lines(["1", "$x^2$"], {name: {"$x^2$": 2500.0} for name in names}, "<b>", "$a$ & $b$")
    Path("page.html").write_text(
        as_html([Finding([], None, [Section("Chart", [], [], lines)], [], [])])
    )
    page = Page("page.html")
    assert {*names, *lines.steps, lines.x_label, lines.y_label, "0", "2,500"} <= set(page.texts)
    assert not {"script", "b"} & set(page.tags)


def test_a_cut_off_summary_is_named(small, capsys):
    run(**small, backend="null", count=10, output="run")
    shutil.copytree("run", "cut")
    Path("cut/mlperf_log_summary.txt").write_text("Scenario : Offline\n")
    assert main(["report", "run", "cut"]) == 2
    assert "cut/mlperf_log_summary.txt is incomplete" in capsys.readouterr().err


def first_screen(*paths):
    return report(paths=paths).with_suffix(".md").read_text().split("\n## ")[0]


@pytest.mark.parametrize(("scenario", "percentile"), [("SingleStream", 90), ("MultiStream", 99)])
@pytest.mark.slow
def test_a_streams_result_is_loadgens_own_figure(golden, scenario, percentile):
    run(**golden.options, scenario=scenario, count=700, device="cpu")
    line = rf"Early stopping {percentile}\S* percentile estimate: (\d+)"
    estimate = int(re.search(line, Path("output/mlperf_log_summary.txt").read_text())[1]) / 1e6
    assert f"{estimate:,.3f} ms of {percentile}th percentile latency" in first_screen("output")


def test_a_toy_run_is_not_set_beside_a_published_result(small, shared):
    run(**small, count=200, output="toy", device="cpu")
    results = json.loads(Path("toy/results.json").read_text())
    Path("toy/results.json").write_text(json.dumps(results | {"other_load": 0.5}))
    text = first_screen("toy", shared / "data/logs/intel_v5.1")
    cautions = text.partition("samples/s")[0]
    for caution in "not comparable", "generated", "cannot be submitted", "other work took 50%":
        assert caution in cautions
    assert "<svg" not in Path("output/report/report.html").read_text().partition("<table")[0]
