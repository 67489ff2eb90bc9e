import inspect
import pydoc

import pytest

import rgat_bench
from rgat_bench import InputError
from rgat_bench.cli.commands import RUN, SUBCOMMANDS
from rgat_bench.cli.main import main


@pytest.mark.parametrize(("name", "command"), [("run", RUN), *SUBCOMMANDS.items()])
def test_help_shows_every_option(name, command):
    function, options = getattr(rgat_bench, name), command.settings.options()
    assert inspect.signature(function).parameters.keys() >= options.keys()
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert all(f" {option}: " in text for option in options)
    assert name in dir(rgat_bench)


def test_the_signature_of_predictor_has_its_defaults():
    parameters = inspect.signature(rgat_bench.Predictor).parameters
    assert next(iter(parameters)) == "dataset_path"
    assert (parameters["dtype"].default, parameters["model"].default) == ("fp32", None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: rgat_bench.run(batch_size=8),
            "^there is no option `batch_size`; did you mean `max_batchsize`",
        ),
        (
            lambda: rgat_bench.run(fanout=[5], backend="null"),
            "no option `fanout`; did you mean `fanouts`",
        ),
        (lambda: rgat_bench.train(epoch=3), "no option `epoch`; did you mean `epochs`"),
        (lambda: rgat_bench.Predictor(nodetype="a"), "did you mean `node_type`"),
        (lambda: rgat_bench.run(max_batchsize=0), "^`max_batchsize` 0: "),
        (lambda: rgat_bench.run("a", "b"), "only dataset_path can be given by position"),
        (lambda: rgat_bench.check("a", path="a"), "path is given twice"),
        (lambda: rgat_bench.run("--seed/x", random_weights=True), "cannot read --seed/x"),
    ],
)
def test_errors_name_keywords(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_command_line_still_names_flags(capsys):
    assert main(["--max-batchsize", "0"]) == 2
    assert "--max-batchsize 0" in capsys.readouterr().err


def test_paths_may_be_given_by_position():
    folder = rgat_bench.generate("graph", scale=0.003, features=8)
    assert rgat_bench.prepare(folder) == rgat_bench.prepare(dataset_path=folder)
