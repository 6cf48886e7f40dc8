"""Tests `sweep`: its flags, its folds, its intervals and whole sweeps."""

import csv
import itertools
from pathlib import Path
from unittest import mock

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies

import classifier
import support
from classifier import cli
from classifier.cli.sweep import varied_values
from classifier.data.examples import Examples
from classifier.data.holdout import folds_of
from classifier.evaluation.spread import mean_and_interval
from classifier.runs.directory import RunDirectory
from classifier.tasks.base import make_task
from classifier.training import finish
from classifier.workflows.sweep.running import _mean_scores
from classifier.workflows.sweep.trials import Trial


def sweep(*flags):
    config = support.command("validation_dataset=null", "train.epochs=1")[-1]
    with mock.patch.object(finish, "write_export"):
        return cli.execute(cli.parse(["sweep", "--config", config, "--model_dir", "all", *flags]))


def table():
    return list(csv.DictReader(Path("all/sweep.csv").read_text().splitlines()))


def test_commas_in_brackets_and_quotes_belong_to_a_value():
    found = varied_values(["a=[1, 2],[3,4]", "b={c: 1, d: [2, 3]}, 'x,y' ,it's,z's"])
    assert found == {"a": ["[1, 2]", "[3,4]"], "b": ["{c: 1, d: [2, 3]}", "'x,y'", "it's", "z's"]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "nothing to compare"),
        (["--folds", "1"], "--folds: should be 2 or more"),
        (["--vary", "seed"], "write KEY=A,B,C"),
        (["--vary", "seed=1,1"], "twice"),
        (["--vary", "seed=1,two"], "--vary: seed: should be a whole number"),
        (["--vary", "seed=1,2", "--folds", "501"], "over 1,000 runs"),
    ],
)
def test_a_mistake_is_refused_before_any_run(flags, words, capsys):
    assert sweep(*flags) == 2
    assert words in capsys.readouterr().err and not Path("all").exists()


def test_somebody_elses_table_is_kept(capsys):
    Path("all").mkdir()
    Path("all/sweep.csv").write_text("mine")
    assert sweep("--folds", "2") == 2
    assert support.snapshot("all") == {"sweep.csv": b"mine"}


def test_the_interval_is_students_with_nadeau_and_bengios_variance():
    half = 4.302653 * 0.1 * (1 / 3 + 1 / 2) ** 0.5  # t, from a table, with two degrees of freedom
    assert mean_and_interval([0.7, 0.8, 0.9]) == pytest.approx((0.8, 0.8 - half, 0.8 + half))


@hypothesis.given(
    strategies.lists(strategies.integers(0, 3), min_size=30), strategies.integers(2, 5)
)
def test_folds_spread_each_class_evenly_and_keep_groups_whole(labels, count):
    labels = np.array(labels)
    examples = Examples.from_pixels("", np.zeros((len(labels), 1, 1, 1), np.uint8), labels)
    folds = folds_of(examples, count)
    for label in set(labels):
        assert np.ptp(np.bincount(folds[labels == label], minlength=count)) <= 1
    groups = np.array([str(index % 7) for index in range(len(labels))], object)
    folds = folds_of(Examples(**vars(examples) | {"groups": groups}), count)
    assert len(set(zip(groups, folds, strict=True))) == 7 and set(folds) == set(range(count))


@pytest.mark.slow
def test_a_sweep_leaves_a_held_run_to_its_job_and_completes_the_table_later(capsys):
    flags = ("--vary", "model.learning_rate.initial_lr=0.05,1e30", "--folds", "2")
    with mock.patch("classifier.workflows.sweep.running.train_and_eval"):
        sweep(*flags)
    with RunDirectory(f"all/{table()[1]['run']}").held():
        assert sweep(*flags) == 0
    assert [row["status"] for row in table()] == ["finished", "waiting", "failed", "failed"]
    assert "Other jobs are still training 1 of the runs" in capsys.readouterr().out
    assert sweep(*flags) == 0
    rows = table()
    settings = [(row["model.learning_rate.initial_lr"], row["fold"]) for row in rows]
    assert settings == list(itertools.product(("0.05", "1e30"), "12"))
    scores = [support.summary(f"all/{row['run']}")["validation"] for row in rows[:2]]
    assert [float(row["accuracy"]) for row in rows[:2]] == [each["accuracy"] for each in scores]
    assert sum(each["examples"] for each in scores) == 48
    mean = f"{np.mean([each['accuracy'] for each in scores]):.2%}"
    assert mean in capsys.readouterr().out and mean in Path("all/sweep.html").read_text()


@pytest.mark.slow
def test_an_invalid_combination_is_listed_and_the_others_are_trained(capsys):
    fixed = ("--set", "train_dataset={fold: [1, 2], augmenter: {name: basic, mixup: 0.2}}")
    varied = ("train_dataset.batch_size=7,8", "train_dataset.validation_fraction=0.2,0.1")
    assert sweep(*fixed, *(f"--vary={each}" for each in varied)) == 0
    rows = {tuple(row[key.partition("=")[0]] for key in varied): row for row in table()}
    assert [key for key, row in rows.items() if row["status"] != "invalid"] == [("8", "0.1")]
    assert rows["8", "0.1"]["status"] == "finished" and "even" in rows["7", "0.1"]["problem"]
    assert "3 of the runs are invalid" in capsys.readouterr().out


def test_folds_that_agree_keep_the_interval_of_their_examples():
    trials = [Trial({}, fold, support.config()) for fold in (1, 2)]
    rows = [{"accuracy": 0.5, "examples": 50}] * 2
    (mean,) = _mean_scores(make_task("multiclass", ()), "accuracy", trials, rows)
    assert mean.interval == pytest.approx((0.4038, 0.5962), abs=1e-4)  # Wilson's, of 50 in 100


def test_the_least_error_comes_first_and_its_interval_may_pass_one():
    trials = [Trial({"a": a}, fold, support.config()) for a in "xy" for fold in (1, 2)]
    rows = [{"mean_absolute_error": error} for error in (30, 32, 20, 20.1)]
    means = _mean_scores(make_task("regression", ()), "mean_absolute_error", trials, rows)
    assert [mean.title for mean in means] == ["a=y", "a=x"] and means[0].interval[0] > 18


def test_a_fold_takes_the_place_of_a_validation_split_however_large():
    for seed, split in enumerate(("train", "validation")):
        support.write_photos(f"photos/{split}", count=4, seed=seed)
    splits = support.load(data_dir="photos", fold=[1, 2])
    assert [len(splits[name]) for name in ("train", "validation")] == [6, 6]


def test_from_python_it_returns_the_rows_of_its_table():
    config = support.config("validation_dataset=null", "train.epochs=1")
    vary = {"model.model_params.hidden_sizes": [[4], [4, 4]], "seed": np.arange(1)}
    with mock.patch.object(finish, "write_export"):
        frame = pd.DataFrame(classifier.sweep(config, vary, model_dir="all"))
    assert list(frame["model.model_params.hidden_sizes"]) == [[4], [4, 4]]
    summaries = [support.summary(f"all/{name}") for name in frame["run"]]
    assert list(frame["accuracy"]) == [each["validation"]["accuracy"] for each in summaries]
    assert list(frame["run"]) == [row["run"] for row in table()]
    with pytest.raises(ValueError, match="vary: seed should have a list"):
        classifier.sweep(config, {"seed": 1})
