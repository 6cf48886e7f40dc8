"""Tests the notebook, and the installation without TensorFlow."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import tomllib
import urllib.request
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
from PIL import Image

import classifier
import support
from support import ROOT, finish, start

EXECUTE = """
import nbclient, nbformat
notebook = nbformat.read("train.ipynb", 4)
nbclient.NotebookClient(notebook).execute()
print(*(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ())))
"""
# This removes what Windows lacks, before the command starts.
WITHOUT_POSIX = """
import asyncio, os, signal, subprocess, sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
for name in ("fork", "getuid", "nice", "sched_getaffinity", "sync", "sysconf"):
    vars(os).pop(name, None)
for name in ("SIGHUP", "SIGPIPE", "SIGUSR1", "pthread_sigmask", "sigwait"):
    delattr(signal, name)
from classifier.cli import run
run()
"""


@pytest.mark.slow
def test_the_notebook_keeps_tensorflow_survives_a_disconnect_and_exports():
    # Like Colab's Python, this one has TensorFlow, and does not have classifier.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "colab"], check=True)
    (site,) = Path("colab").glob("lib/*/site-packages")
    (site / "preinstalled.pth").write_text(sysconfig.get_path("purelib"))
    notebook = nbformat.read(ROOT / "notebooks/train.ipynb", 4)
    notebook.cells[1].source += f"\nPROJECT, SETTINGS = {str(ROOT)!r}, ['train.epochs=2']"
    nbformat.write(notebook, "train.ipynb")
    Path("scratch").mkdir()
    command = [str(Path("colab/bin/python").absolute()), "-c", EXECUTE]
    environment = {
        "TMPDIR": str(Path("scratch").absolute()),
        "JUPYTER_DATA_DIR": "jupyter",
        "IPYTHONDIR": "ipython",
        "PYTHONPATH": "",
    }

    first = start(command, **environment)
    while not list(Path().glob("runs/first/checkpoints/step-*")):
        assert first.poll() is None, finish(first)
        time.sleep(0.02)
    for process in [*psutil.Process(first.pid).children(recursive=True)[::-1], first]:
        process.kill()
    finish(first)
    status, out, err = finish(start(command, **environment))

    assert status == 0 and "Resuming at step" in out, err
    assert Path("runs/first/onnx/model.onnx").exists()
    assert support.summary("runs/first")["best"]["accuracy"] > 0.8
    installed = {path.name.partition("-")[0] for path in site.glob("*.dist-info")}
    assert installed == {"classifier"}


def test_the_deploy_installation_asks_for_nothing_new():
    full, light = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "deploy")
    )
    assert set(light["dependencies"]) < set(full["dependencies"])
    assert all(light[key] == full[key] for key in ("name", "version", "requires-python", "scripts"))


@pytest.mark.slow
def test_without_tensorflow_an_export_predicts_evaluates_and_serves():
    support.write_photos("photos")
    support.train(*support.PHOTOS, "decision.unfamiliar=0.3", exports=True)
    support.write_photos("new", count=2, seed=1)
    photo = Image.open("new/red/1.png")
    for ending, mode in {"webp": "RGB", "gif": "P", "bmp": "RGB", "tif": "RGB", "png": "1"}.items():
        photo.convert(mode).save(f"new/red/other.{ending}")
    photo.resize((2100, 30)).save("new/red/wide.webp")
    expected = classifier.Predictor("run").predict("new")
    accuracy = classifier.evaluate("run", data_dir="new")["accuracy"]

    for name in ("classifier", "deploy"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("build"))
    shutil.copy(ROOT / "constraints.txt", "source")
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, "light"], check=True)
    install = [uv, "pip", "install", "--python=../light", "-c", "constraints.txt", "./deploy"]
    # The download cache is the user's own, which run.sh has filled.
    environment = os.environ | {"XDG_CACHE_HOME": os.path.expanduser("~/.cache")}
    subprocess.run(install, cwd="source", env=environment, check=True, capture_output=True)
    shutil.rmtree("source")

    def command(*arguments):
        return start(["light/bin/python", "-c", WITHOUT_POSIX, *arguments], PYTHONPATH="")

    status, _, err = finish(command("predict", "run/export", "new", "--destination=new.jsonl"))
    assert status == 0, err
    found = [json.loads(line) for line in Path("new.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(
        [row["probability"] for row in found], [row["probability"] for row in expected], atol=1e-6
    )
    Path("budget.xlsx").write_text("This is beside the data, and needs openpyxl.")
    assert finish(command("evaluate", "run/export", "--data_dir=new"))[0] == 0
    shutil.make_archive("new", "zip", "new")
    status, out, err = finish(command("evaluate", "run/export", "--data_dir=new.zip"))
    assert status == 0 and json.loads(out)["accuracy"] == accuracy, err
    with command("serve", "run/export", "--port=0") as server:
        try:
            address = server.stdout.readline().strip()
            photo.save(upload := io.BytesIO(), "WEBP", lossless=True)
            (answer,) = json.load(urllib.request.urlopen(f"{address}/predict", upload.getvalue()))
            page = urllib.request.urlopen(address).read()
        finally:
            server.terminate()
    (of_png,) = [row for row in expected if row["path"] == "new/red/1.png"]
    assert answer["probability"] == pytest.approx(of_png["probability"]) and b"<html" in page
    for arguments in (
        ["train", "--config=digits"],
        ["export", "run"],
        ["audit", "photos"],
        ["predict", "run/export", "new", "--destination=new.parquet"],
    ):
        status, _, err = finish(command(*arguments))
        assert status == 2 and re.search("needs .*pip install", err.splitlines()[-1]), err
