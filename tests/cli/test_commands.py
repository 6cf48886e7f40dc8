"""Tests the command line, mostly by running the real commands in separate processes."""

import argparse
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import classifier
import support
from classifier import cli
from classifier.cli.flags import config_from
from classifier.garden import flags as garden_flags
from processes import Forked
from support import EVERYTHING, ROOT, finish, outcome, saved_steps, start

CLASSIFIER = str(Path(sys.executable).with_name("classifier"))
INTERRUPTED = (*EVERYTHING, "train.callbacks.custom=user_code:Interrupt")


def run_in_process(capsys, *arguments):
    status = cli.execute(cli.parse([str(argument) for argument in arguments]))
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["--help"], 0, "evaluate"),
        (["train", "--set", "train.epocs=1"], 2, "Did you mean epochs?"),
        (["train", "--config", "digts"], 2, "Did you mean digits?"),
        (["train", "--conf", "digits"], 2, "unrecognized arguments"),
        (
            ["check", "--config", "digits", "--data_dir", "x"],
            2,
            "--data_dir: train_dataset.data_dir",
        ),
    ],
)
def test_help_and_mistakes_are_answered_without_tensorflow(arguments, status, expected):
    found, out, err = finish(start([CLASSIFIER, *arguments], PYTHONPROFILEIMPORTTIME="1"))
    assert found == status and expected in out + err
    assert "tensorflow" not in err and "numpy" not in err and "Traceback" not in err


def flags_in_help(capsys, parse, *arguments):
    with pytest.raises(SystemExit):
        parse([*arguments, "--help"])
    return set(re.findall(r"--\w+", capsys.readouterr().out))


def test_check_accepts_model_gardens_flags_but_only_the_script_lists_them(capsys):
    garden_parser = argparse.ArgumentParser(add_help=False)
    garden_flags.add_flags(garden_parser)
    documented = set(re.findall(r"--\w+", garden_parser.format_usage()))
    assert {"--model_type", "--params_override", "--tpu", "--SWITCH_TO"} <= documented
    assert documented <= flags_in_help(capsys, cli.parse_script)
    listed = flags_in_help(capsys, cli.parse, "check")
    assert "--tpu_topology" in listed and not listed & documented

    flags = ["--model_type=vgg", "--dataset=imagenet", "--log_steps=3", "--run_eagerly"]
    config = config_from(cli.parse(["check", *flags, "--params_override=train.epochs=7"]))
    assert (config.model.name, config.train.epochs) == ("vgg16", 7)
    assert config.train.time_history.log_steps == 3 and config.runtime.run_eagerly


@pytest.mark.parametrize("command", [*cli._COMMANDS, "train.py"])
def test_every_flag_has_a_help_text(command, monkeypatch):
    parsers = []
    monkeypatch.setattr(cli._Parser, "print_help", lambda parser: parsers.append(parser))
    with pytest.raises(SystemExit):
        cli.parse_script(["--help"]) if command == "train.py" else cli.parse([command, "--help"])
    (parser,) = parsers
    assert parser.description and parser.format_help()
    assert [action.dest for action in parser._actions if not action.help] == []


def test_the_public_names_are_few():
    assert dir(classifier) == [
        "ExperimentConfig",
        "Predictor",
        "auto",
        "compare",
        "evaluate",
        "export",
        "load_config",
        "sweep",
        "train_and_eval",
    ]


@pytest.mark.slow
def test_a_folder_alone_is_an_experiment(capsys):
    support.write_photos("my photos")
    status, out, _ = run_in_process(capsys, "check", "--data_dir", "my photos")
    assert status == 0 and "3 classes: blue, green, red" in out
    assert [path.name for path in Path("runs").iterdir()] == ["my photos-batch.png"]
    status, out, _ = run_in_process(
        capsys, "train", "--data_dir", "my photos", "--set", "train.epochs=2"
    )
    assert status == 0 and "classifier evaluate 'runs/my photos'" in out
    status, out, _ = run_in_process(capsys, "evaluate", "runs/my photos")
    assert json.loads(out)["accuracy"] == support.summary("runs/my photos")["best"]["accuracy"]
    status, out, _ = run_in_process(capsys, "export", "runs/my photos", "--destination", "model")
    assert Path(out.strip(), "saved_model.pb").exists()


def test_a_name_cannot_reach_the_terminal_as_an_escape_code(capsys):
    status, _, err = run_in_process(capsys, "train", "--data_dir", "a\x1b[2Jb")
    assert status == 2 and r"a\x1b[2Jb" in err


@pytest.mark.slow
def test_a_run_that_is_killed_and_stopped_ends_like_an_unbroken_one():
    status, _, err = finish(start(support.command(*EVERYTHING, "model_dir=unbroken")))
    assert status == 0
    assert all(
        line.startswith(("Data", "Model", "Distribution", "Step", "Epoch", "SavedModel"))
        or "too few" in line
        for line in err.splitlines()
    )
    command = support.command(*INTERRUPTED, "train.checkpoint.every_steps=4")
    assert finish(Forked(command, SIGNAL="SIGKILL", STEP="9"))[0] == -signal.SIGKILL
    assert saved_steps()[-1] == 8
    through_run_sh = [ROOT / "run.sh", "train", *command[2:]]
    assert finish(start(through_run_sh, SIGNAL="SIGTERM", STEP="11"))[0] == 143
    assert saved_steps()[-1] == 11

    status, _, err = finish(Forked(command, most_bytes=8000))  # as a full disk would
    assert status == 1 and "File too large" in err and "Traceback" not in err
    assert (saved_steps()[-1], support.summary()["status"]) == (11, "failed")

    assert finish(Forked(command))[0] == 0
    assert outcome() == outcome("unbroken") and support.exported() == support.exported("unbroken")
    status, out, _ = finish(Forked([*command, "--mode", "eval"]))
    assert json.loads(out)["loss"] == pytest.approx(support.summary()["best"]["loss"], rel=1e-6)


@pytest.mark.slow
def test_a_second_job_is_refused_and_a_second_ctrl_c_leaves_at_once():
    command = support.command(*INTERRUPTED)
    first = Forked(command, SIGNAL="SIGINT", STEP="5", HANG="hanging")
    while not Path("hanging").exists():
        assert first.poll() is None
        time.sleep(0.05)
    status, _, err = finish(Forked(command))
    assert status == 2 and f"process {first.pid}" in err
    first.send_signal(signal.SIGINT)
    assert (finish(first)[0], saved_steps()) == (130, [])


@pytest.mark.thorough
@pytest.mark.slow
def test_a_short_chaos_run():
    command = [sys.executable, ROOT / "benchmarks/chaos.py", "work", "--stops=1", "--configs=1"]
    quick = ["--only=model=mlp", "--only=replicas=1", "--only=start=random"]
    quick += ["--only=distillation=off", "--only=source=cached"]
    status, out, err = finish(start([*command, *quick]))
    assert status == 0 and "every run is identical" in out, out + err


def test_run_sh_names_a_wrong_python():
    for name in ("run.sh", "constraints.txt", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, name)
    Path("old").write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.8.1\n')
    Path("old").chmod(0o755)
    status, _, err = finish(start(["./run.sh"], PYTHON="./old"))
    assert status == 2 and "needs Python 3.11, 3.12 or 3.13, but ./old is Python 3.8.1" in err


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs setsid, and GNU's env")
def test_a_run_is_saved_when_its_terminal_closes_and_under_nohup_goes_on_without_one():
    def without_terminal(step, *before):
        """Closes the terminal while the job waits after that step."""
        master, slave = pty.openpty()
        command = ["setsid", "-cw", *before, *support.command(*EVERYTHING, waiting)]
        environment = os.environ | {
            "PYTHONPATH": str(ROOT / "tests"),
            "STEP": step,
            "TERM": "xterm",
        }
        job = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=environment)
        while not Path("waiting").exists():
            assert job.poll() is None
            if select.select([master], [], [], 0.05)[0]:
                os.read(master, 9999)
        os.close(slave), os.close(master)
        time.sleep(0.3)
        Path("waiting").unlink()
        return job.wait(120), support.summary()["status"], saved_steps()[-1]

    waiting = "train.callbacks.custom=user_code:Wait"
    assert without_terminal("3", "env", "--default-signal=HUP") == (129, "stopped", 3)
    assert without_terminal("5", "env", "--ignore-signal=HUP") == (0, "finished", 18)


@pytest.mark.parametrize(
    ("redirection", "status", "words"),
    [("2>&-", 0, ""), (">/dev/full", 1, "No space left"), (">&-", 1, "cannot write the output")],
)
def test_streams_that_cannot_be_written_give_no_traceback(redirection, status, words):
    if "full" in redirection and not Path("/dev/full").exists():
        pytest.skip("only Linux has /dev/full")
    found, _, err = finish(start(["sh", "-c", f'"$0" --help {redirection}', CLASSIFIER]))
    assert found == status and words in err and "Traceback" not in err and "Exception" not in err
