import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import classifier
import forms
import support
from classifier import cli
from classifier.errors import UserError


def predict(capsys, *arguments):
    status = cli.execute(cli.parse(["predict", *map(str, arguments)]))
    return status, *capsys.readouterr()


def test_a_run_its_export_and_the_signature_agree(trained):
    paths = sorted(support.write_photos("new", count=7, seed=1).glob("*/*"))
    model = tf.saved_model.load(str(trained / "export")).signatures["serving_default"]
    served = model(image_bytes=tf.constant([path.read_bytes() for path in paths]))
    for source in (trained, trained / "export"):
        results = classifier.Predictor(source).predict("new", top_k=9)
        assert [result["path"] for result in results] == list(map(str, paths))
        assert [r["class_name"].encode() for r in results] == list(served["class_name"].numpy())
        found = [[each["probability"] for each in result["top_k"]] for result in results]
        np.testing.assert_allclose(found, -np.sort(-served["probabilities"]), atol=1e-6)


def test_every_kind_of_input_gives_the_same_answer(trained):
    path = support.write_photos("new [1]", ["red"], count=2) / "red/1.png"
    (image := Image.open(path)).save("scan.tiff")
    pixels = np.asarray(image)
    inputs = [path, "*/**/1.p?g", "*.tiff", path.read_bytes(), image, pixels, pixels[None]]
    predictor = classifier.Predictor(trained)
    found = [result["probability"] for result in predictor.predict(inputs)]
    assert found == pytest.approx([found[0]] * len(inputs), abs=1e-6)
    with pytest.raises(UserError, match="uint8"):
        predictor.predict(pixels / 255)


def test_unreadable_files_are_named_and_the_rest_scored(trained, capsys):
    support.write_photos("new", ["red"], count=2)
    Path("new/red/cut.jpg").write_bytes(Path("new/red/0.jpg").read_bytes()[:300])
    Path("new/notes.txt").write_text("litter")
    Path("new/._0.jpg").write_text("litter")
    status, out, err = predict(capsys, trained, "new", "gone*.png", "--output_format=jsonl")
    assert [json.loads(line)["path"] for line in out.splitlines()] == [
        "new/red/0.jpg",
        "new/red/1.png",
    ]
    assert status == 2 and "cut.jpg" in err and "gone*.png" in err and "notes" not in err


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(trained, capsys):
    Image.new("RGB", (9, 9)).save(name := '@a,"b"\n\x1b[0m.png')
    _, out, _ = predict(capsys, trained, name, "--top_k=4", "--output_format=csv")
    (row,) = csv.DictReader(io.StringIO(out))
    assert row["path"] == '\'@a,"b"\\n\\x1b[0m.png' and "'=1+1\\x1b[2J" in row.values()
    assert sum(float(row[key]) for key in row if "probability" in key) == pytest.approx(1, abs=1e-5)
    status, out, _ = predict(capsys, trained, name, "--top_k=4")
    assert status == 0 and "\x1b" not in out and out.count("\n") == 1


def test_a_folder_that_holds_no_model_is_refused():
    with pytest.raises(UserError, match="is no run and no export"):
        classifier.Predictor(".")


def test_eval_mode_scores_the_data_that_the_command_names(trained, capsys):
    support.write_photos("new/val", ["green", "red"], count=2)
    support.write_photos("new/train", ["green", "red"], count=1)
    flags = ["--mode=eval", f"--model_dir={trained}", "--data_dir=new"]
    assert cli.execute(cli.parse_script(flags)) == 0
    assert json.loads(capsys.readouterr().out) == classifier.evaluate(trained, data_dir="new")


def test_data_that_has_moved_is_scored_as_before_and_training_images_are_owned_up_to(
    trained, capsys
):
    expected, photos = classifier.evaluate(trained), trained.parent / "photos"
    assert classifier.evaluate(trained, data_dir=shutil.copytree(photos, "moved")) == expected
    assert "only its validation split" in capsys.readouterr().err
    assert classifier.evaluate(trained, data_dir=photos)["examples"] == 32
    assert (
        f"{32 - expected['examples']} of these 32 images were trained on" in capsys.readouterr().err
    )
    shutil.rmtree("moved/green")
    part = classifier.evaluate(trained, data_dir="moved")
    held_out = expected["examples"] - expected["classes"]["green"]["examples"]
    assert (part["examples"], part["trained_on"]) == (24, 24 - held_out)
    assert part["without_leaks"]["examples"] == held_out


@pytest.mark.slow
def test_a_run_is_still_scored_and_exported_after_a_class_is_added(capsys):
    support.write_photos("photos")
    support.train(*support.PHOTOS, "train.epochs=1")
    expected = classifier.evaluate("run")
    support.write_photos("photos", ["amber"], seed=1)
    assert classifier.evaluate("run") == expected and "amber" in capsys.readouterr().err
    classifier.export("run")
    assert json.loads(Path("run/export/assets.extra/classifier.json").read_text())["check"][
        "is_real_data"
    ]


@pytest.mark.slow
def test_a_tables_images_may_have_moved_too(capsys):
    rows = [
        f"{p.relative_to('a/b')},{p.parent.name}" for p in support.write_photos("a/b").glob("*/*")
    ]
    Path("t.csv").write_text("\n".join(["path,label", *rows]))
    support.train_until(
        4, *support.PHOTOS, "train_dataset={builder: csv, data_dir: t.csv, image_dir: a/b}"
    )
    expected = classifier.evaluate("run")
    Path("a").rename("c")
    with pytest.raises(UserError, match=r"(?s)moved.* image_dir"):
        classifier.evaluate("run")
    assert cli.execute(cli.parse(["evaluate", "run", "--image_dir=c/b"])) == 0
    assert json.loads(capsys.readouterr().out) == expected
    assert (
        classifier.evaluate("run", data_dir=Path("t.csv").rename("u.csv"), image_dir="c/b")
        == expected
    )


def test_tables_archives_and_shards_are_answered_with_their_ids(trained, capsys):
    photos = forms.photos()[:4]
    forms.flat(photos, "data/test")
    forms.flat([p._replace(data=forms.png(99)) for p in photos], "data/train")
    forms.table(
        "data/sample_submission.csv",
        ["id", "red", "blue"],
        ([p.stem, 0.5, 0.5] for p in photos[::-1]),
    )
    forms.parquet("shards/test.parquet", photos, forms.labels_of(photos))
    shutil.make_archive("new", "gztar", "data/test")

    def rows(path):
        status, out, _ = predict(capsys, trained, path, "--output_format=csv")
        assert status == 0
        return list(csv.DictReader(io.StringIO(out)))

    expected = [float(row["probability"]) for row in rows("data/test")]
    for found, key, values in (
        (rows("data/sample_submission.csv")[::-1], "id", [p.stem for p in photos]),
        (rows("shards"), "id", [p.name for p in photos]),
        (rows("new.tar.gz"), "path", [f"new.tar.gz/{p.name}" for p in photos]),
    ):
        assert [row[key] for row in found] == values
        assert [float(row["probability"]) for row in found] == pytest.approx(expected, abs=2e-6)


ALONE = """
import json, sys, classifier
predictor = classifier.Predictor(sys.argv[1])
usual = predictor.predict("new", 3), predictor.embed("new").tolist()
print(json.dumps(["tensorflow" in sys.modules, *usual, predictor.predict("odd.webp", 3)]))
"""


@pytest.mark.thorough
@pytest.mark.slow
def test_an_export_answers_without_tensorflow_and_keeps_to_itself(trained):
    paths = sorted(support.write_photos("new", count=2, seed=1).glob("*/*"))
    Image.open(paths[0]).save("odd.webp", lossless=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("ORT_", "TF_"))}
    job = subprocess.run(
        [sys.executable, "-c", ALONE, trained / "export"],
        env=environment | {"HOME": os.getcwd()},
        capture_output=True,
        check=True,
    )
    has_imported, results, features, (odd,) = json.loads(job.stdout)
    assert not has_imported and not job.stderr
    assert not list(Path().rglob("Microsoft")), "where ONNX Runtime keeps its telemetry"
    of_run = classifier.Predictor(trained)
    assert results == of_run.predict("new", 3) and odd["top_k"] == results[0]["top_k"]
    assert features == of_run.embed("new").tolist()


@pytest.mark.parametrize("contents", [None, b"cut off"])
def test_without_its_graph_an_export_answers_through_tensorflow(trained, contents):
    support.write_photos("new", count=2, seed=1)
    graph = Path(shutil.copytree(trained / "export", "copy"), "assets.extra/direct.npz")
    graph.write_bytes(contents) if contents else graph.unlink()
    found, expected = (classifier.Predictor(x) for x in ("copy", trained / "export"))
    np.testing.assert_allclose(found.embed("new"), expected.embed("new"), atol=1e-5)
    for one, other in zip(found.predict("new"), expected.predict("new"), strict=True):
        assert one["probability"] == pytest.approx(other["probability"], abs=1e-6)
