"""An export changes no file but its own, and never leaves its folder without a whole model."""

import contextlib
import hashlib
import itertools
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import classifier
import support
from classifier.errors import UserError
from classifier.runs.export_folder import LITERT, SAVED_MODEL, ExportFolder
from classifier.runtime.stores.disk import LocalFiles

ABOUT = {"format": 1, "class_names": ["a"], "preprocessing": {}, "versions": {}}
# Exports the run in each line of its input, and answers with the outcome.
EXPORTER = """
import json, sys, classifier
for line in sys.stdin:
    try:
        print(bool(classifier.export(*json.loads(line))), flush=True)
    except ValueError:
        print("refused", flush=True)
"""
WORDS = [
    "assets",
    "assets.extra",
    "variables",
    "x.partial",
    ".x.partial",
    ".lock",
    ".lease",
    "labels.txt",
    "README",
    "é\n",
]
PATHS = st.lists(st.sampled_from([*WORDS, "tf_serving_warmup_requests"]), min_size=1, max_size=3)
FOREIGN = st.dictionaries(PATHS.map("/".join), st.binary(max_size=4), max_size=6)


def write(folder, version, layout=SAVED_MODEL):
    contents = {name: f"{version} {name}".encode() for name in layout.names[1:]}
    ExportFolder(os.path.abspath(folder), layout).write(contents, ABOUT | {"step": version})


def whole_version(folder):
    """None if it was replaced while it was being looked at."""
    about = json.loads(text := Path(folder, SAVED_MODEL.about).read_text())
    found = {n: hashlib.sha256(Path(folder, n).read_bytes()).hexdigest() for n in about["files"]}
    if Path(folder, SAVED_MODEL.about).read_text() != text:
        return None
    assert found == about["files"] and set(SAVED_MODEL.names[1:]) <= set(found)
    return about["step"]


@pytest.mark.thorough
@pytest.mark.slow
def test_two_processes_export_at_once_into_folders_that_hold_anything(trained):
    def export(exporter, which, folder):
        print(json.dumps([str(trained), which, folder]), file=exporter.stdin, flush=True)

    @settings(max_examples=int(os.environ.get("EXPORT_EXAMPLES", 4)))
    @given(FOREIGN)
    def check(foreign):
        folder = tempfile.mkdtemp(dir=".")
        for name, data in foreign.items():
            with contextlib.suppress(OSError):  # another may be in its way
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(data)
        before = support.snapshot(folder)
        is_blocked = any(Path(folder, name).is_file() for name in ("variables", "assets.extra"))
        for exporter, which in zip(exporters, ("latest", "step-00000004"), strict=True):
            export(exporter, which, folder)
        has_appeared = False
        while len(select.select([e.stdout for e in exporters], [], [], 0.002)[0]) < 2:
            if has_appeared := has_appeared or Path(folder, "saved_model.pb").exists():
                whole_version(folder)
        answers = [exporter.stdout.readline().strip() for exporter in exporters]
        assert answers == ["refused" if is_blocked else "True"] * 2
        after = support.snapshot(folder)
        assert before.items() <= after.items()
        assert set(after) - set(before) == (
            set()
            if is_blocked
            else {*SAVED_MODEL.names, "model_card.md", "assets.extra/direct.npz"}
        )
        assert is_blocked or whole_version(folder)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", EXPORTER], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", EXPORTER], **pipes) as other,
    ):
        exporters = (one, other)
        check()


@pytest.mark.parametrize("has_links", [True, False])
def test_a_kill_at_any_point_leaves_a_whole_model_and_the_next_export_works(has_links, monkeypatch):
    class Killed(BaseException):
        pass

    def rename(self, source, target, real=LocalFiles._rename):
        if "lease" not in target and next(changes) == allowed:
            raise Killed
        real(self, source, target)

    def no_link(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    seen = set()
    for allowed in itertools.count():
        write(folder := f"model{allowed}", 1)
        changes = itertools.count()
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(LocalFiles, "_rename", rename)
            write(folder, 2)
            break
        if has_links or Path(folder, "saved_model.pb").exists():
            seen.add(whole_version(folder))
        write(folder, 3)
        assert whole_version(folder) == 3 and set(support.snapshot(folder)) == set(
            SAVED_MODEL.names
        )
        assert not any(path.is_symlink() for path in Path(folder).rglob("*"))
    assert seen == ({1, 2} if has_links else {1}) and allowed >= 10


@pytest.mark.parametrize("name", [*SAVED_MODEL.names, *LITERT.names])
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_file_that_we_did_not_write_is_never_replaced(name, is_edited):
    layout = LITERT if name in LITERT.names else SAVED_MODEL
    if is_edited:
        write("mine", 1, layout)
    Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
    Path("mine", name).write_text('{"format": "mine"}')
    before = support.snapshot("mine")
    with pytest.raises(UserError, match=f"would replace .*{name}"):
        write("mine", 2, layout)
    assert support.snapshot("mine") == before


def test_a_link_stays_and_its_target_gets_the_model():
    write("real", 1)
    Path("link").symlink_to("real")
    write("link", 2)
    assert Path("link").is_symlink() and whole_version("real") == 2


@pytest.fixture
def mount_point():
    Path("run/export").mkdir(parents=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "none", "run/export"], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount")
    yield os.path.abspath("run/export")
    subprocess.run(["umount", "-l", os.path.abspath("run/export")], check=True)


@pytest.mark.slow
def test_a_mount_point_is_exported_into_and_emptied_by_a_restart(mount_point):
    support.train("train.epochs=1", exports=True)
    write(mount_point, 1)
    support.train_until(1, restart=True)
    assert os.listdir(mount_point) == [] and whole_version("run/earlier/1/export") == 1


def test_another_precision_is_replaced_with_a_notice(copy, capsys):
    write("run/tflite", 1, LITERT)
    about = Path("run/tflite/classifier.json")
    about.write_text(json.dumps(json.loads(about.read_text()) | {"precision": "int8"}))
    classifier.export("run", format="tflite")
    assert "replaced the int8 model" in capsys.readouterr().err
