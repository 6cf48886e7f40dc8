import dataclasses
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from sklearn import metrics

import classifier
import support
from browsing import WIDTHS, assert_fits, assert_usable, browser, cells
from classifier import cli
from classifier.data.sources import embedded
from classifier.evaluation.details import make_details
from classifier.evaluation.shipped import SeenImages
from classifier.inference.decisions import Decisions
from classifier.inference.model import AnsweredSplit
from classifier.planning.plan import make_plan
from classifier.reports import page
from classifier.reports.history import History
from classifier.runs.directory import RunDirectory
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs

REPORTED = "train.callbacks.enable_report=true"
NAMES = ["<b>=1+1", "blue", "red"]


@pytest.mark.slow
def test_a_browser_shows_scikit_learns_figures_and_names_as_typed():
    support.write_photos("photos/train", NAMES)  # the first two look alike
    support.write_photos("photos/val", NAMES, count=9, seed=1)
    support.train_until(4, *support.PHOTOS, REPORTED)
    support.train(*support.PHOTOS, REPORTED)
    results = classifier.Predictor("run").predict("photos/val")
    pair = ([Path(r["path"]).parent.name for r in results], [r["class_name"] for r in results])
    scores = metrics.precision_recall_fscore_support(*pair, labels=NAMES, zero_division=np.nan)
    with browser("run/report.html") as tab:
        assert tab.inner_text("#accuracy") == f"{metrics.accuracy_score(*pair):.2%}"
        assert tab.inner_text("#f1") == f"{metrics.f1_score(*pair, average='macro'):.2%}"
        assert cells(tab, "classes") == [
            [name, *(f"{share:.2%}".replace("nan%", "-") for share in shares), "9"]
            for name, *shares in zip(NAMES, *scores[:3], strict=True)
        ]
        matrix = [[int(count or 0) for count in row[1:]] for row in cells(tab, "matrix")]
        assert matrix == metrics.confusion_matrix(*pair, labels=NAMES).tolist()
        widths = tab.eval_on_selector_all(
            "#mistakes img:not(.heat)", "all => all.map(i => i.naturalWidth)"
        )
        assert widths == [8] * int(np.not_equal(*pair).sum())
        assert tab.locator(".stop").count() == 4  # one in each chart
        assert f"{metrics.accuracy_score(*pair):.2%} of 27 validation" in tab.inner_text("#quality")
        assert NAMES[scores[1].argmin()] in tab.inner_text("#weakest")
        assert_usable(tab)
    by_class = classifier.evaluate("run")["classes"]
    assert [by_class[name]["recall"] for name in NAMES] == scores[1].tolist()


def write_page(names, count):
    support.train(support.UNSAVED)
    examples = embedded.synthetic("", count, len(names), 3)
    examples = dataclasses.replace(examples, class_names=names)
    plan = make_plan(support.config("train_dataset.num_classes=null"), {"train": examples}, 1, None)
    logits = np.random.default_rng(0).normal(size=(count, len(names)))
    logits += 3 * np.eye(len(names))[examples.labels]
    decisions, outputs = Decisions(plan.task), Outputs(examples.labels, logits)
    answered = AnsweredSplit("test", examples, outputs, decisions.of_split(logits, None))
    details = make_details(plan.spec, decisions, answered, SeenImages(), 1)
    page.write(page.report(History.read(RunDirectory("run")), details), "many.html")


def check_scrolls_on_a_phone(tab, scroller):
    size = tab.viewport_size
    tab.set_viewport_size({"width": min(WIDTHS), "height": 800})
    scroller.locator(".scroll-hint").wait_for()
    assert_fits(tab)
    scroller.press("ArrowRight")
    expect(scroller).not_to_have_js_property("scrollLeft", 0)
    tab.set_viewport_size(size)


@pytest.mark.thorough
@pytest.mark.slow
def test_seventeen_classes_have_a_whole_matrix_and_a_thousand_fit_on_the_page():
    hostile = ['<img src=x onerror=alert(1)>"', "W" * 120]
    write_page([*hostile, *(f"a long name of class {number}" for number in range(15))], 17_000)
    with browser("many.html") as tab:
        hidden = "x => [x.scrollWidth - x.clientWidth, x.scrollHeight - x.clientHeight]"
        matrix = tab.locator(".scroller:has(#matrix)")
        assert matrix.evaluate(hidden) == [0, 0]
        assert not matrix.locator(".scroll-hint").is_visible()
        assert_fits(tab)
        check_scrolls_on_a_phone(tab, matrix)
        write_page(list(map(str, range(1000))), 5000)
        tab.reload()
        assert tab.locator("#classes tbody tr").count() == 1000 and tab.is_visible("#map")
        size = tab.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
        assert size[0] <= tab.viewport_size["width"] and size[1] < 4000
        tab.locator(".show-all input").press("Space")
        assert tab.locator("#classes tbody tr").last.is_visible()
        assert tab.locator(".scroller:has(#classes)").evaluate(hidden) == [0, 0]
    assert Path("many.html").stat().st_size < 500_000


@pytest.mark.slow
def test_the_command_reports_an_unfinished_run_and_compares_runs(capsys):
    support.train_until(8)
    support.train("model_dir=other", "seed=7", support.UNSAVED)
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"split": "tr')  # as a running job may leave it for a moment
    assert cli.execute(cli.parse(["report", "run"])) == 0
    accuracy = support.summary()["best"]["accuracy"]
    assert f'id="accuracy">{accuracy:.2%}' in Path("run/report.html").read_text()
    assert cli.execute(cli.parse(["report", "run", "other"])) == 0
    differences = Path("comparison.html").read_text().partition('id="differences"')[2]
    assert "seed" in differences and "batch_size" not in differences
    assert capsys.readouterr().out.split() == ["run/report.html", "comparison.html"]
    assert "different images" not in Path("comparison.html").read_text()
    support.train("model_dir=fewer", "validation_dataset.num_examples=9", support.UNSAVED)
    assert cli.execute(cli.parse(["report", "run", "fewer"])) == 0
    for text in (Path("comparison.html").read_text(), capsys.readouterr().err):
        assert "validation scores are of different images (21, 9," in text
    means = [page.Mean("<b>" + "W" * 90, 2, 3, 0.5, (0.4, 0.6)), page.Mean("b", 0, 3, None, None)]
    page.write(page.sweep("all", "accuracy", means, make_task("multiclass", NAMES)), "sweep.html")
    with browser("comparison.html") as tab:
        assert_usable(tab)
        Path("sweep.html").replace("comparison.html")
        tab.reload()
        assert_usable(tab)


@pytest.mark.slow
def test_a_model_that_knows_only_the_commonest_class_is_announced_as_such(capsys):
    for split in ("train", "val"):
        for index in range(20):
            (folder := Path("photos", split, "common" if index > 1 else "rare")).mkdir(
                parents=True, exist_ok=True
            )
            Image.new("RGB", (8, 8), (index, 0, len(split))).save(folder / f"{index}.png")
    flags = support.command(*support.PHOTOS, REPORTED, "train_dataset.std=1e6")[2:]
    assert cli.execute(cli.parse(["train", *flags])) == 0
    out, err = capsys.readouterr()
    assert "90.00% at epoch 2 (20 examples; 95% interval 69.9% to 97.2%)" in out
    assert "commonest class scores 90.00%. Balanced accuracy: 50.00%" in out
    assert "no better" in err and "no better" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_page_or_picture_that_is_not_ours_is_not_replaced(capsys):
    support.train(support.UNSAVED)
    for name in ("mine.html", "run-batch.png"):
        Path(name).write_text("mine")
    assert cli.execute(cli.parse(["report", "run", "--destination=mine.html"])) == 2
    for _ in range(2):
        assert cli.execute(cli.parse(["report", "run"])) == 0
        assert cli.execute(cli.parse(["check", *support.command()[2:]])) == 0
    assert Path("mine.html").read_text() == Path("run-batch.png").read_text() == "mine"
    assert sorted(map(str, Path().glob("*.png"))) == ["run-batch-2.png", "run-batch.png"]
