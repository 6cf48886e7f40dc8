"""Tests ONNX and LiteRT exports as models, and the rest of `Predictor`'s interface."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import published
import pytest

import classifier
import support


@pytest.mark.slow
@pytest.mark.parametrize(("format", "name"), [("onnx", "model.onnx"), ("tflite", "model.tflite")])
def test_the_file_that_ships_predicts_and_is_scored(decided, format, name):
    shutil.copytree(decided[1] / "run", "run")
    trained, test = classifier.Predictor("run"), decided[1] / "photos/test"
    trained.export(format=format)
    expected = pd.DataFrame(trained.predict(test))
    for path in (f"run/{format}", f"run/{format}/{name}"):
        shipped = pickle.loads(pickle.dumps(classifier.Predictor(path)))
        found = pd.DataFrame(shipped.predict(test))
        assert found[["class_name", "decision"]].equals(expected[["class_name", "decision"]])
        np.testing.assert_allclose(found["probability"], expected["probability"], atol=0.02)
    is_right = found["class_name"] == [Path(path).parent.name for path in found["path"]]
    assert shipped.evaluate(test)["accuracy"] == pytest.approx(is_right.mean())
    assert classifier.evaluate(path)["examples"] == shipped.summary["validation"]["examples"] == 36
    with pytest.raises(ValueError, match="an ONNX or LiteRT file"):
        shipped.embed(test)
    shutil.copy(path, name)
    with pytest.raises(ValueError, match=r"has no classifier\.json beside it"):
        classifier.Predictor(name)
    Path(path).write_bytes(Path(path).read_bytes()[:-9])
    with pytest.raises(ValueError, match="is not the file"):
        classifier.Predictor(path)


def test_a_predictor_has_its_runs_path_summary_and_scores(decided):
    run = decided[1] / "run"
    predictor = classifier.Predictor(run)
    assert (predictor.path, predictor.summary) == (str(run), support.summary(run))
    assert predictor.evaluate() == classifier.evaluate(run)
    paths = sorted((decided[1] / "photos/test").glob("*/*"))
    frame = pd.DataFrame({"path": map(str, paths), "label": [x.parent.name for x in paths]})
    assert predictor.evaluate(frame)["accuracy"] == predictor.summary["test"]["accuracy"]


@pytest.mark.slow
def test_a_pickled_predictor_needs_neither_its_files_nor_tensorflow(decided):
    shutil.copytree(decided[1] / "run", "run")
    published.write_siglip()
    support.write_photos("new", count=1)
    predictors = [
        classifier.Predictor("run"),
        classifier.Predictor("siglip", classes=["red", "blue"]),
    ]
    expected = [each.predict("new") for each in predictors]
    pickled = pickle.dumps(predictors)
    for folder in ("run", "siglip", ".cache"):
        shutil.rmtree(folder)
    script = (
        "import pickle, sys; sys.modules['tensorflow'] = None;"
        "pickle.dump([x.predict('new') for x in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=pickled, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert pickle.loads(done.stdout) == expected


@pytest.mark.thorough
@pytest.mark.slow
def test_a_pickled_predictor_of_your_own_model_answers_alike():
    support.write_photos("photos", count=4)
    model = "model={name: 'user_code:linear', model_params: null}"
    support.train(*support.PHOTOS, model, "train.epochs=1", exports=True)
    for path in ("run", "run/export"):
        predictor = classifier.Predictor(path)
        assert pickle.loads(pickle.dumps(predictor)).predict("photos") == predictor.predict(
            "photos"
        )
