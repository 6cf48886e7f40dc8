"""Drives the real `classifier label`: its routes for scripts, its guards, and its page."""

import contextlib
import csv
import http.client
import json
import shutil
import signal
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect
from published import write_siglip, write_vit

import support
from browsing import FAILED_REQUEST, assert_usable, browser
from classifier.planning.pretrained import IMAGE_TEXT_MODEL

pytestmark = pytest.mark.slow
expect.set_options(timeout=90_000)
HOSTILE = "<img src=x onerror=alert(1)>\"'&" + "W" * 90


class Server:
    def __init__(self, cache, *flags, port=0):
        command = [str(Path(sys.executable).with_name("classifier")), "label", "photos", *flags]
        command += ["--port", str(port), "--set", "model.pretrained=vit"]
        self.process = support.start(command, XDG_CACHE_HOME=str(cache))
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        self.port, self.token = urlsplit(self.url).port, self.url.partition("?token=")[2]

    def request(self, path, body=None, **headers):
        """Returns the status and the body, which is parsed if it is JSON."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            headers = {"Authorization": f"Bearer {self.token}"} | headers
            headers["Content-Type"] = "application/json"
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            data = response.read()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.loads(data) if is_json else data

    def wait_until(self, is_ready):
        deadline = time.monotonic() + 120
        while not is_ready(status := self.request("/api/status")[1]):
            assert time.monotonic() < deadline and not status["problems"], status
            time.sleep(0.1)
        return status

    def kill(self):
        self.process.kill()
        self.process.communicate(timeout=60)  # The pipes close once the workers have gone too.


@pytest.fixture
def start(tmp_path_factory):
    """Starts servers that share a cache, so that the network is converted only once."""
    write_vit()
    servers = []

    def started(*flags, **options):
        servers.append(Server(tmp_path_factory.getbasetemp() / "label-cache", *flags, **options))
        return servers[-1]

    yield started
    for server in servers:
        server.process.kill()


def table():
    with open("labels.csv", encoding="utf-8") as file:
        return {Path(row["path"]).name: row["label"] for row in csv.DictReader(file)}


def test_a_script_labels_through_a_kill_and_strangers_get_nothing(start):
    colours = support.write_pile(count=90)
    Path("photos/broken.jpg").write_bytes(b"\xff\xd8 no image")
    Path("secret.txt").write_text("secret")
    photos = support.snapshot("photos")
    server = start()
    for path in ("/", "/api/next", "/api/status", "/images/1"):
        assert server.request(path, Authorization="Bearer wrong")[0] == 401
        assert server.request(path, Host="evil.example")[0] == 403
        assert server.request(path, Origin="http://evil.example")[0] == 403
    assert server.request("/api/labels", [{"id": 1, "label": "x"}], Authorization="")[0] == 401
    for path in ("/images/999", "/images/..%2Fsecret.txt", "/static/..%2Fapp.py", "/secret.txt"):
        assert server.request(path)[0] == 404
    for body in ([{"id": 999, "label": "x"}], [{"id": 1}], [{"id": 1, "label": ["a", "b"]}], {}):
        assert server.request("/api/labels", body)[0] == 400
    assert server.request("/api/next?count=100000")[0] == 400

    server.wait_until(lambda status: not status["counts"]["pending"])
    given = {}
    for _ in range(3):
        cards = server.request("/api/next?count=20")[1]
        labels = {card["id"]: colours[Path(card["path"]).name] for card in cards}
        body = [{"id": image, "label": label} for image, label in labels.items()]
        assert server.request("/api/labels", body)[0] == 200
        given |= {Path(card["path"]).name: labels[card["id"]] for card in cards}
    assert {card["id"]: card["suggestion"] for card in cards} == labels
    server.kill()
    assert table() == given and len(given) == 60

    colours |= support.write_pile(count=3, prefix="new", seed=1)
    server = start()
    server.wait_until(lambda status: not status["counts"]["pending"])
    left = {Path(card["path"]).name for card in server.request("/api/next?count=100")[1]}
    assert left == colours.keys() - given.keys()
    server.process.send_signal(signal.SIGINT)
    status, out, err = support.finish(server.process)
    assert status == 0 and "classifier auto labels.csv" in out and "Traceback" not in err
    assert photos.items() <= support.snapshot("photos").items()


def test_the_page_by_keyboard_through_a_reload_two_tabs_and_a_killed_server(start):
    colours = support.write_pile(count=110, prefix=HOSTILE.replace("/", ""))
    write_siglip(IMAGE_TEXT_MODEL)
    flags = ("--classes", "red,green,blue")
    server = start(*flags)

    def name_of(card):
        return card.get_attribute("title").partition("\n")[2]

    def label_the_screen():
        for name in map(name_of, tab.locator(".image").all()):
            tab.keyboard.press(str(1 + ["red", "green", "blue"].index(colours[name])))
        with tab.expect_response("**/api/next*"):
            tab.keyboard.press("Enter")
        expect(tab.locator("[data-state=person]")).to_have_count(0)

    with browser(server.url, tolerated=[FAILED_REQUEST]) as tab:
        tab.set_viewport_size({"width": 1280, "height": 1400})
        keys, current = tab.keyboard, tab.locator(".image.current")
        expect(tab.locator("[data-state=suggested]").first).to_be_visible()  # from the names alone
        server.wait_until(lambda status: not status["counts"]["pending"])
        for _ in range(2):
            label_the_screen()
        assert table().items() <= colours.items() and len(table()) == 48
        expect(tab.locator(".score b")).to_have_text("100%")

        # Enter confirms a screenful, and undo brings that screen back.
        suggested = set(map(name_of, tab.locator("[data-state=suggested]").all()))
        with tab.expect_response("**/api/next*"):
            keys.press("Enter")
        assert table().keys() >= suggested and table().items() <= colours.items()
        with tab.expect_response("**/api/undo"):
            keys.press("z")
        expect(tab.locator("#screen")).to_have_attribute("aria-busy", "false")
        expect(tab.locator("#toast")).to_contain_text("Undid labelling")
        assert len(table()) == 48 and set(map(name_of, tab.locator(".image").all())) >= suggested

        keys.press("v")  # The random images that measure the accuracy have no suggestions.
        expect(tab.locator("#view-title")).to_have_text("Measure the accuracy")
        expect(tab.locator("[data-state=unlabelled]")).to_have_count(24)

        first = name_of(current)
        keys.press("l")
        keys.type(HOSTILE)
        assert_usable(tab)
        keys.press("Enter")
        expect(tab.locator("#classes li").last).to_contain_text(HOSTILE)
        assert table()[first] == HOSTILE
        keys.press("Shift+ArrowRight")
        keys.press("x")
        keys.press("s")
        expect(tab.locator("[data-state=unusable]")).to_have_count(2)
        expect(tab.locator("[data-state=skipped]")).to_have_count(1)
        assert_usable(tab)
        for key in ("f", "?", "d"):
            keys.press(key)
            expect(tab.locator("dialog[open]")).to_be_visible()
            assert_usable(tab)
            keys.press("Escape")
        assert tab.locator("#command").text_content() == "classifier auto labels.csv"

        # A second tab merges the new class away, and the first tab follows.
        other = tab.context.new_page()
        other.goto(server.url)
        other.locator("#classes button").last.click()
        other.get_by_role("button", name="Rename or merge").click()
        other.keyboard.type(colours[first])
        other.keyboard.press("Enter")
        expect(other.locator("#view-title")).to_have_text(colours[first])
        other.close()
        expect(tab.locator("[data-state=person] .chip")).to_have_text(f"✓ {colours[first]}")

        server.kill()
        unsent = name_of(current)
        keys.press("2")
        expect(tab.locator("#offline")).to_contain_text("server is not answering")
        expect(tab.locator("[data-state=unsent]")).to_have_count(1)
        assert_usable(tab)
        tab.goto("about:blank")
        assert unsent not in table()
        start(*flags, port=server.port)
        tab.goto(server.url)
        expect(tab.locator("#labelled")).to_have_text("50 of 110 labelled")
        assert table()[unsent] == "green"


@pytest.mark.thorough
def test_a_wrong_label_and_a_copy_are_reviewed_and_an_image_has_one_state(start):
    for name, colour in support.write_pile("pile", count=45).items():
        Path("photos", colour).mkdir(parents=True, exist_ok=True)
        Image.open(f"pile/{name}").save(f"photos/{colour}/{name}")
    shutil.copy("photos/red/0.png", "photos/blue/copy.png")
    server = start()
    with browser(server.url) as tab:
        tab.set_viewport_size({"width": 390, "height": 800})
        tab.get_by_role("button", name="Review").click()
        expect(tab.get_by_role("listbox", name="Looks like red")).to_be_visible()
        cards = tab.locator(".image[title$='copy.png']")
        expect(cards).to_have_count(2)
        assert_usable(tab)
        # The enlarged image is the one that gets the label, whatever is selected behind it.
        others = tab.locator(".image:not([title$='copy.png'])")
        others.first.click()
        cards.first.dblclick()
        tab.locator("#viewer-classes").get_by_role("button", name="green").click()
        expect(cards.locator(".chip")).to_have_text(["✓ green", "✓ green"])
        expect(others.first).to_have_attribute("data-state", "suspect")
        tab.keyboard.press("Escape")
        cards.first.click()
        tab.locator("#class-buttons").get_by_role("button", name="red").click()
        expect(cards.locator(".chip")).to_have_text(["✓ red", "✓ red"])
        assert table()["copy.png"] == "red"

        tab.get_by_label("Allow several for one image").check()
        expect(tab.get_by_role("button", name="No tag")).to_be_visible()
        tab.locator("#classes").get_by_role("button", name="green").click()
        expect(tab.locator("#view-title")).to_have_text("green")
        tab.keyboard.press("1")
        expect(tab.locator(".current .chip")).to_have_text("✓ green, blue")
        assert "blue;green" in table().values()
