"""What earlier releases have stored. Add an archive for each new format, and never change one."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import classifier
import support


@pytest.mark.slow
@pytest.mark.parametrize(
    "archive", sorted((support.ROOT / "tests/stored").glob("*.tar.gz")), ids=lambda path: path.name
)
def test_a_stored_run_is_scored_predicts_and_goes_on(archive):
    with tarfile.open(archive) as stored:
        stored.extractall(filter="data")
    best = json.loads(Path("run/summary.json").read_text())["best"]
    assert classifier.evaluate("run")["loss"] == pytest.approx(best["loss"], rel=1e-4)
    pixels = np.full((9, 9, 3), 99, np.uint8)
    old, new = (classifier.Predictor(path).predict(pixels)[0] for path in ("run/export", "run"))
    assert old["probability"] == pytest.approx(new["probability"], abs=1e-5)
    for run in ("unbroken", "run"):
        longer = ["train.epochs=3", f"model_dir={run}"]
        classifier.train_and_eval(classifier.load_config("run/params.yaml", longer))
    found = support.tensors()
    for name, expected in support.tensors("unbroken").items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4, rtol=1e-4, err_msg=name)
