"""Tests `predict --destination`, `--sort_into`, and `embed` to Parquet."""

import csv
import json
import os
import shutil
import signal
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

import classifier
import support
from classifier import cli
from classifier.inference.model import Model
from classifier.runs.lock import Lock
from classifier.runtime.files import files_at
from classifier.runtime.stores.disk import LocalFiles
from classifier.serving.bulk import parts

COLUMNS = ["path", "id", "class_name", "probability", "decision", "error"]


def run(capsys, *arguments):
    status = cli.execute(cli.parse(list(map(str, arguments))))
    return status, *capsys.readouterr()


@pytest.fixture
def model(decided):
    return decided[1] / "run"


@pytest.fixture
def scored(monkeypatch):
    """Collects every file that a model is given."""
    files, answer = [], Model.answer_and_measure
    monkeypatch.setattr(
        Model, "answer_and_measure", lambda self, batch: files.extend(batch) or answer(self, batch)
    )
    return files


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_each_input_has_a_row_with_the_same_columns(model, ending, capsys):
    support.write_photos("new", ["=red"], count=3)
    Path("new/cut.jpg").write_bytes(Path("new/=red/0.jpg").read_bytes()[:300])
    Path("new/notes.txt").write_text("litter")
    Path("list.csv").write_text("id,path\n007,new/=red/1.png\n")
    status, out, err = run(
        capsys, "predict", model, "new", "list.csv", "--destination", f"r.{ending}"
    )
    assert status == 2 and "1 of the 5 images could not be read" in err
    table = {
        "csv": lambda: pd.read_csv("r.csv", dtype={"id": str}),
        "jsonl": lambda: pd.read_json("r.jsonl", lines=True, dtype={"id": str}),
        "parquet": lambda: pd.read_parquet("r.parquet"),
    }[ending]()
    expected = pd.DataFrame(classifier.Predictor(model).predict(["new", "list.csv"]))
    assert list(table) == COLUMNS and table["id"].iloc[-1] == "007"
    for column in ("path", "class_name", "decision", "error"):
        assert list(table[column].fillna("")) == list(expected[column].fillna(""))
    np.testing.assert_allclose(table["probability"], expected["probability"], atol=1e-6)
    refused = (expected["decision"].dropna() != "accepted").mean()
    assert "Scored 4 images" in out and f"refused {refused:.1%}" in out


def test_only_added_changed_and_unreadable_files_are_scored_again(model, scored, capsys):
    support.write_photos("new", count=6)
    Path("new/late.png").write_text("still being copied")
    command = ("predict", model, "new", "--destination")
    run(capsys, *command, "new/r.csv")
    shutil.copytree("new", "copy", copy_function=shutil.copyfile)  # as on a new machine
    shutil.rmtree("new")
    os.rename("copy", "new")
    support.write_photos("more", ["red"], count=4, seed=5)
    for number, name in enumerate(["green/added.jpg", "late.png", "red/2.jpg"]):
        next(Path("more/red").glob(f"{number}.*")).rename(f"new/{name}")
    Path("new/blue/0.jpg").unlink()
    scored.clear()
    assert run(capsys, *command, "new/r.csv")[0] == 0
    assert scored == [
        Path("new", x).read_bytes() for x in ("green/added.jpg", "late.png", "red/2.jpg")
    ]
    run(capsys, *command, "fresh.csv")
    assert Path("new/r.csv").read_bytes() == Path("fresh.csv").read_bytes()


@pytest.mark.slow
def test_another_model_is_refused_until_the_job_is_restarted(model, trained, scored, capsys):
    support.write_photos("new", count=1)
    flags = ("new", "--destination", "r.csv")
    run(capsys, "predict", model, *flags)
    before = Path("r.csv").read_bytes()
    assert run(capsys, "predict", model / "export", *flags)[0] == 0 and len(scored) == 3
    for arguments, words in [
        ((trained,), "another model"),
        ((model, "--top_k=2"), "another --top_k"),
    ]:
        status, _, err = run(capsys, "predict", arguments[0], *flags, *arguments[1:])
        assert status == 2 and words in err and Path("r.csv").read_bytes() == before
    assert run(capsys, "predict", trained, *flags, "--restart")[0] == 0
    assert Path("r.csv").read_bytes() != before and len(scored) == 6


def test_nothing_of_the_users_is_replaced(model, capsys):
    support.write_photos("new", count=1)
    run(capsys, "predict", model, "new", "--destination", "edited.csv")
    run(capsys, "predict", model, "new", "--destination", "kept.csv")
    Path("mine.csv").write_bytes(Path("edited.csv").read_bytes())
    Path("edited.csv").write_text(Path("edited.csv").read_text() + "my note\n")
    Path("taken.csv.parts").mkdir()
    Path("taken.csv.parts/00000001.part").write_text("mine")
    before = support.snapshot(".")
    for name, words in [
        ("mine", "not written"),
        ("edited", "changed since"),
        ("taken", "not written"),
    ]:
        status, _, err = run(
            capsys, "predict", model, "new", f"--destination={name}.csv", "--restart"
        )
        assert status == 2 and words in err
    assert support.snapshot(".") == before and not Path("mine.csv.parts").exists()
    status, _, err = run(capsys, "predict", model, "mistyped", "--destination", "kept.csv")
    assert status == 2 and "nothing was written" in err
    assert Path("kept.csv").read_bytes() == before["kept.csv"]
    _, _, err = run(capsys, "predict", model, "./new/red/", "--destination", "kept.csv")
    assert "had 3 rows, and now has 1" in err and "New or changed files: 0" in err
    with Lock(LocalFiles(), os.path.abspath("kept.csv.parts")):
        assert "another job" in run(capsys, "predict", model, "new", "--destination=kept.csv")[2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--destination=r.xlsx"], "should end in one of .csv, .jsonl, .parquet"),
        (["--restart"], "only with --destination"),
        (["--destination=r.csv", "--output_format=csv"], "ending gives the format"),
        (["--sort_into=s", "--explain=e"], "cannot be used with --sort_into"),
        (["--sort_into=."], "holds the images to sort"),
        (["--ray=ray://head:10001"], "--ray: "),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(model, flags, words, capsys):
    support.write_photos("new", count=1)
    status, _, err = run(capsys, "predict", model, "new", *flags)
    assert status == 2 and words in err and set(os.listdir()) <= {"new", ".cache"}


def test_a_damaged_part_is_scored_again(model, capsys, monkeypatch):
    monkeypatch.setattr(parts, "_MAX_ROWS", 4)
    support.write_photos("new", count=4)
    run(capsys, "predict", model, "new", "--destination", "r.jsonl")
    before = Path("r.jsonl").read_bytes()
    Path("r.jsonl").unlink()
    Path("r.jsonl.parts/00000002.part").write_bytes(b"PK")
    _, _, err = run(capsys, "predict", model, "new", "--destination", "r.jsonl")
    assert "8 of the 12" in err and Path("r.jsonl").read_bytes() == before


@pytest.mark.slow
def test_killed_again_and_again_it_writes_the_bytes_of_an_unbroken_job(model, capsys):
    support.write_photos("new", count=150)
    arguments = ["predict", str(model), "new", "--destination"]
    run(capsys, *arguments, "unbroken.parquet")
    script = (
        "import classifier.cli as cli, classifier.serving.bulk.parts as parts;"
        "parts._MAX_ROWS = 5; cli.run()"
    )
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        wanted = len(list(Path().glob("r.parquet.parts/*.part"))) + 3
        job = support.start([sys.executable, "-c", script, *arguments, "r.parquet"])
        while len(list(Path().glob("r.parquet.parts/*.part"))) < wanted and job.poll() is None:
            time.sleep(0.002)
        job.send_signal(number)
        assert "Traceback" not in support.finish(job)[2]
    status, _, err = run(capsys, *arguments, "r.parquet")
    assert status == 0 and "were scored earlier" in err
    assert Path("r.parquet").read_bytes() == Path("unbroken.parquet").read_bytes()


def test_embeddings_in_parquet_are_those_of_the_predictor(model, capsys):
    support.write_photos("new", ["red"], count=2)
    run(capsys, "embed", model, "new", "--destination", "e.parquet")
    support.write_photos("new", ["blue"], count=2, seed=1)
    assert run(capsys, "embed", model, "new", "gone.png", "--destination", "e.parquet")[0] == 2
    table = pd.read_parquet("e.parquet")
    assert list(table) == ["path", "id", "embedding", "error"] and table["embedding"][4] is None
    expected = classifier.Predictor(model).embed("new")
    np.testing.assert_array_equal(np.stack(table["embedding"][:4]), expected)


@pytest.mark.slow
def test_a_job_resumes_in_a_bucket(model, store, scored, capsys):
    support.write_photos("new", count=1)
    for destination in ("gs://bucket/r.csv", "gs://bucket/r.csv", "r.csv"):
        assert run(capsys, "predict", model, "new", "--destination", destination)[0] == 0
    assert files_at("gs://bucket").read("gs://bucket/r.csv") == Path("r.csv").read_bytes()
    assert len(scored) == 6


def test_sorting_only_adds_links_and_copies(model, trained, capsys):
    support.write_photos("new", count=4)
    with zipfile.ZipFile("packed.zip", "w") as archive:
        archive.write("new/red/1.png", "inside.png")
    results = classifier.Predictor(model).predict(["new", "packed.zip"])
    folders = [
        x["class_name"].replace("<b>", "_b_") if x["decision"] == "accepted" else x["decision"]
        for x in results
    ]
    Path("new/sorted", folders[0]).mkdir(parents=True)
    Path("new/sorted", folders[0], "0.jpg").write_text("mine")
    before = support.snapshot("new")
    for _ in range(2):
        status, out, _ = run(
            capsys, "predict", model, "new", "packed.zip", "--sort_into=new/sorted"
        )
        assert status == 0 and len(out.splitlines()) == len(results)
    assert len(classifier.Predictor(model).predict("new")) == 12  # A later job skips them too.
    assert before.items() <= support.snapshot("new").items()
    links = [path for path in Path("new/sorted").glob("*/*") if path.is_symlink()]
    assert {os.path.relpath(link.resolve()): link.parent.name for link in links} == {
        result["path"]: folder for result, folder in zip(results[:-1], folders, strict=False)
    }
    assert len(links) == 12
    assert Path("new/sorted", folders[-1], "inside.png").read_bytes() == before["red/1.png"]
    assert "another model" in run(capsys, "predict", trained, "new", "--sort_into=new/sorted")[2]


@pytest.mark.slow
def test_blurred_photos_sound_the_drift_warning_also_from_a_lone_export(capsys):
    support.write_photos("photos", count=40)
    keys = "train_dataset={image_size: 12, validation_fraction: 0.6}"
    support.train(*support.PHOTOS, keys, exports=True)
    shutil.move("run/export", "shipped")
    paths = sorted(support.write_photos("new", count=30, seed=1).glob("*/*"))
    _, out, err = run(capsys, "predict", "shipped", "new", "--destination=r.csv")
    assert "No drift" in out and "drifted" not in err
    for path in paths[::3]:
        Image.open(path).filter(ImageFilter.GaussianBlur(3)).save(path)
    _, out, err = run(capsys, "predict", "shipped", "new", "--destination=r.csv")
    assert "have drifted" in err and "unusually blurred" in err
    counts = pd.read_csv("r.csv")["class_name"].value_counts()
    assert all(
        [name, str(count)] in [x.split()[:2] for x in out.splitlines()]
        for name, count in counts.items()
    )
    stored = json.loads(Path("shipped/assets.extra/classifier.json").read_text())["drift"]
    classifier.export("run")
    again = json.loads(Path("run/export/assets.extra/classifier.json").read_text())["drift"]
    np.testing.assert_allclose(list(again.values()), list(stored.values()), rtol=1e-4)


def test_hostile_names_stay_text_and_inside_the_folder(trained, capsys):
    support.write_photos("new", ["red", "green", "x"], count=3)
    os.rename("new/x/0.jpg", os.fsdecode(b"new/x/line\nbreak\xff.jpg"))
    os.rename("new/x/1.png", "=sum.png")
    for ending in ("csv", "parquet"):
        flags = [f"--destination=r.{ending}", "--sort_into=sorted", "--top_k=4"]
        assert run(capsys, "predict", trained, "new", "=sum.png", *flags)[0] == 0
    with open("r.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 10 and not any(cell.startswith("=") for row in rows for cell in row)
    assert "new/x/line\nbreak\\udcff.jpg" in list(pd.read_parquet("r.parquet")["path"])
    assert len(list(Path("sorted").glob("*/*"))) == 9
