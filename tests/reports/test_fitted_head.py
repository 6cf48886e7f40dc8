"""A run that only fits a linear head is described as that, and not as one step of SGD."""

import re
from pathlib import Path

import pytest

import support
from classifier import cli
from classifier.workflows.auto import recipes

FITTED = "A linear head was fitted to the frozen backbone's features of 48 images."
TRAINING_WORDS = re.compile(r"sgd|epoch|\bsteps?\b|resum|tensorboard|global batch|interrupt", re.I)


def read_page(path, until):
    """Returns the page's HTML from its title to the heading `until`."""
    body = Path(path).read_text().partition("<h1>")[2].partition(f"<h2>{until}")[0]
    return re.sub(r'src="[^"]*"', "", body).replace("&#39;", "'")


@pytest.mark.slow
def test_the_console_and_the_pages_describe_the_fit_and_no_training_steps(capsys):
    support.train("model_dir=backbone", "train.epochs=1")
    keys = [f"{key}={value}" for key, value in recipes.head().items()]
    head = (*keys, "model.pretrained=backbone", "train.callbacks.enable_report=true")
    capsys.readouterr()

    # Fit and validate the head, then reopen the run to score and export it.
    support.train(*head, _finishes=False)
    fitting = capsys.readouterr().err
    assert FITTED in fitting and "The fitted head: validation loss" in fitting
    assert cli.execute(cli.parse(["train", "--config", "run/params.yaml"])) == 0
    closing, reopening = capsys.readouterr()
    assert "Loaded the fitted head" in reopening
    assert closing.startswith(f"{FITTED}\nValidation accuracy: ")
    assert closing.count("accuracy: ") == closing.count("Balanced accuracy: ") + 1
    assert "The model is exported to run/export." in closing
    report = read_page("run/report.html", until="Config")
    assert FITTED in report and 'aria-label="Loss"' not in report
    for text in (fitting.replace("backbone/checkpoints/step-", ""), reopening, closing, report):
        assert not TRAINING_WORDS.findall(text), text
    assert (support.summary()["step"], support.saved_steps()) == (1, [1])

    for model in ("run", "run/export"):
        assert cli.execute(cli.parse(["evaluate", model])) == 0
        assert re.search(rf"Scoring \S*{model} on ", capsys.readouterr().err)

    assert cli.execute(cli.parse(["report", "run", "backbone"])) == 0
    comparison = read_page("comparison.html", until="Config keys that differ")
    assert FITTED in comparison
    assert '<g class="c1">' in comparison and '<g class="c0">' not in comparison
    optimizers = '<th>model.optimizer.name</th><td class="text">not used</td>'
    assert optimizers in Path("comparison.html").read_text()
