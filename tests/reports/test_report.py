import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

import classifier
import support
from classifier import cli
from classifier.data import embedded
from classifier.data.preprocess import Preprocessing
from classifier.reports import figures, page
from classifier.reports.details import make_details
from classifier.runs.directory import RunDirectory

REPORTED = "train.callbacks.enable_report=true"
NAMES = ["<b>=1+1", "blue", "red"]


@contextlib.contextmanager
def browser(path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium, args=quiet).new_page()
        noise, url = [], Path(path).resolve().as_uri()
        tab.on("console", noise.append)
        tab.on("pageerror", noise.append)
        tab.on("request", lambda r: r.url.startswith(("data:", url)) or noise.append(r))
        tab.goto(url)
        yield tab
        assert noise == []


def cells(tab, table):
    rows = tab.locator(f"#{table} tbody tr").all()
    return [row.locator("th, td").all_inner_texts() for row in rows]


def guesses(classes, count):
    random = np.random.default_rng(0)
    labels = np.arange(count) % classes
    predicted = np.where(random.random(count) < 0.7, labels, random.integers(1, classes, count))
    confidence = random.uniform(0.2, 1, count)
    return figures.Predictions(labels, predicted, confidence, confidence, np.ones(count))


def test_the_figures_are_scikit_learns():
    found = guesses(7, 200).subset(np.arange(200) % 7 != 3)  # one class is only ever predicted
    pair = (found.labels, found.predicted)
    expected = metrics.precision_recall_fscore_support(*pair, zero_division=np.nan)
    table = [list(row.values()) for row in figures.by_class(found, "abcdefg").values()]
    np.testing.assert_allclose(np.array(table, float).T, expected)
    with pytest.warns(UserWarning):
        balanced = metrics.balanced_accuracy_score(*pair)
    assert figures.class_means(found) == pytest.approx(
        {"balanced_accuracy": balanced, "macro_f1": metrics.f1_score(*pair, average="macro")}
    )
    bins = [(each["accuracy"], each["confidence"]) for each in figures.calibration(found)]
    np.testing.assert_allclose(
        np.transpose(bins), calibration_curve(found.is_right, found.confidence, n_bins=10)
    )
    for right in (0, 31, 40):
        interval = scipy.stats.binomtest(right, 40).proportion_ci(method="wilson")
        assert figures.wilson_interval(right / 40, 40) == pytest.approx(tuple(interval), abs=1e-6)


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
        widths = tab.eval_on_selector_all("#mistakes img", "all => all.map(i => i.naturalWidth)")
        assert widths == [8] * int(np.not_equal(*pair).sum())
        assert tab.locator(".stop").count() == 4  # one in each chart
    by_class = classifier.evaluate("run")["classes"]
    assert [by_class[name]["recall"] for name in NAMES] == scores[1].tolist()


@pytest.mark.slow
def test_a_thousand_classes_fit_on_the_page():
    support.train(support.UNSAVED)
    examples, history = (
        embedded.synthetic("", 5000, 1000, 3),
        page.History.read(RunDirectory("run")),
    )
    details = make_details(
        guesses(1000, 5000), examples, Preprocessing((8, 8, 3), (), ()), "test", 1
    )
    page.write(page.report(history, details), "many.html")
    with browser("many.html") as tab:
        assert tab.locator("#classes tbody tr").count() == 1000 and tab.is_visible("#map")
        size = tab.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
        assert size[0] <= tab.viewport_size["width"] and size[1] < 4000
    assert Path("many.html").stat().st_size < 500_000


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
