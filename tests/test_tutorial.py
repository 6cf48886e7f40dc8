"""Runs the shell commands of `docs/tutorial.md`, and checks what the page says about them."""

import csv
import json
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
from published import write_vit

import support
from classifier import cli

PAGE = (support.ROOT / "docs/tutorial.md").read_text()
DOCUMENTED_ADDRESS = "http://127.0.0.1:8501"
# The tiny local model needs no download, and so short a budget leaves no time for a second stage.
CHEAP_AUTO = ["--set=model.pretrained=vit", "--minutes=0.001"]


def shell_commands():
    blocks = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


def table_keys(heading):
    """Returns the code in the first column of the table under a heading."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    keys = re.findall(r"^\| `(.+?)` \|", section, re.MULTILINE)
    assert keys
    return keys


def write_pets(folder, count, seed):
    """Writes red photos as the cats, and green photos as the dogs."""
    photos = support.write_photos(folder, ("red", "green"), count, seed)
    (photos / "red").rename(photos / "cat")
    (photos / "green").rename(photos / "dog")


def request_from_server(serve, curl):
    """Starts the server on a free port, and returns its JSON response to the curl command."""
    assert serve[:2] == ["classifier", "serve"]
    assert curl[0] == "curl" and curl[-1].startswith(f"{DOCUMENTED_ADDRESS}/")
    defaults = cli.parse(serve[1:])
    assert f"http://{defaults.host}:{defaults.port}" == DOCUMENTED_ADDRESS

    server = support.start([Path(sys.executable).with_name("classifier"), *serve[1:], "--port=0"])
    try:
        address = server.stdout.readline().strip()
        assert address.startswith("http://127.0.0.1:"), support.finish(server)
        url = curl[-1].replace(DOCUMENTED_ADDRESS, address)
        status, response, errors = support.finish(support.start([*curl[:-1], url], no_proxy="*"))
        assert status == 0, errors
        server.send_signal(signal.SIGINT)
        assert support.finish(server)[0] == 0
    finally:
        server.kill()
    return json.loads(response)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_tutorial_leads_from_photos_to_a_served_model(capsys):
    def run(command, *extra_flags):
        assert command[0] == "classifier"
        status = cli.execute(cli.parse([*command[1:], *extra_flags]))
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    write_vit()
    write_pets("photos", count=20, seed=0)
    write_pets("test_photos", count=5, seed=1)
    Path("new_photos").mkdir()
    shutil.copy("test_photos/dog/0.jpg", "new_photos/pet.jpg")
    check, auto, predict, predict_csv, evaluate, serve, curl = shell_commands()

    counts = re.findall(r"(cat|dog) (\d+)/(\d+)", run(check))
    totals = {name: int(train) + int(validation) for name, train, validation in counts}
    assert totals == {"cat": 20, "dog": 20}
    assert Path(re.search(r"`(\S+\.png)`", PAGE)[1]).is_file()

    assert re.search(r"^\* ", run(auto, *CHEAP_AUTO), re.MULTILINE)
    assert [path for path in table_keys("3. Train") if not Path(path).exists()] == []

    decision, class_name, _, path = run(predict).split()
    assert (decision, class_name, path) == ("accepted", "dog", "new_photos/pet.jpg")
    (row,) = csv.DictReader(run(predict_csv).splitlines())
    assert (row["class_name"], row["class_name_2"]) == ("dog", "cat")

    scores = json.loads(run(evaluate))
    assert set(table_keys("5. Measure the accuracy")) <= scores.keys()
    assert scores["examples"] == 10 and scores["baseline_accuracy"] == 0.5
    assert scores["accuracy"] >= 0.9

    (answer,) = request_from_server(serve, curl)
    assert answer["class_name"] == "dog"
    assert answer["probability"] == pytest.approx(float(row["probability"]), abs=1e-3)
