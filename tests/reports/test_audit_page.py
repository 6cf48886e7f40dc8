"""Tests the audit page on made-up findings, which need no backbone."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from browsing import WIDTHS, assert_usable, browser
from classifier.data import corrections, labels
from classifier.reports import audit_page, page
from classifier.reports.audit_page import AuditedImage, AuditPage, Card, Section

NAMES = ['<img src=x onerror=alert(1)>"', "=1+1,'a", "W" * 90]
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (450, 600, 3), np.uint8))


def image(name, label):
    def photo(side):
        return ImageOps.contain(NOISE, (min(side, 600),) * 2)

    return AuditedImage(f"/photos/{name}", name, "train", label, 600, photo)


def write_page(kind, label, suggestion, path="audit.html"):
    """Writes a page whose first image is on two cards, and returns its two images' paths."""
    first, second = image("</script>" + "long" * 40, label), image("=b.jpg", label)
    sections = [
        Section("label", "likely wrong labels", 1, [Card([first], suggestion, 0.9)]),
        Section("duplicate", "duplicates", 1, [Card([second, first], "", 0.8)]),
        Section("quality", "poor images", 1, [Card([AuditedImage("/x", "x")], "unreadable", 1)]),
    ]
    page.write(page.audit(AuditPage(NAMES[0], 3, sections, kind, NAMES)), path)
    return first.path, second.path


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def saved(tab, kind):
    """Saves by keyboard, and returns the labels by path as training reads and checks them."""
    with tab.expect_download() as saving:
        press(tab, "Control+s")
    rows = corrections.parse(Path(saving.value.path()).read_text(), "corrections.csv")
    for row in rows:
        if row.label is not None:
            assert set(labels.KINDS[kind].names_in(row.label, NAMES)) <= set(NAMES)
    return {row.image: row.label for row in rows}


def ticked(tab):
    return tab.eval_on_selector_all("figure :checked", "all => all.map(box => box.className)")


@pytest.mark.slow
def test_the_page_works_by_keyboard_for_classes_tags_and_numbers():
    first, second = write_page("classes", NAMES[0], NAMES[1])
    with browser("audit.html") as tab:
        check_classes(tab, first, second)
        check_reloads_and_second_tabs(tab, first, second)
        # The next two pages have the same address and the same images, but are other audits.
        write_page("tags", NAMES[0], "")
        tab.reload()
        check_tags(tab, first)
        write_page("numbers", "1;2;3", "1;2;4.5")
        tab.add_init_script(
            "Object.defineProperty(window, 'localStorage', {get() { throw new Error('denied') }})"
        )
        tab.reload()
        assert "a reload would lose them" in tab.inner_text("#no-storage:visible")
        check_numbers(tab, first)


def check_classes(tab, first, second):
    assert tab.locator("#label img").evaluate("i => i.decode().then(() => i.naturalWidth)") < 200
    press(tab, "ArrowRight", "c")
    assert ticked(tab) == ["relabel", "relabel"]
    assert saved(tab, "classes") == {first: NAMES[1]}
    assert_usable(tab)
    press(tab, "x")
    assert ticked(tab) == ["exclude", "exclude"]

    press(tab, "ArrowRight", "Enter")
    assert tab.locator("#viewer img").evaluate("i => i.decode().then(() => i.naturalWidth)") == 600
    assert tab.locator("#editor option").all_text_contents() == NAMES
    press(tab, "c", "End", "ArrowLeft", "ArrowRight")  # These arrows move, and change no label.
    assert_usable(tab)
    assert saved(tab, "classes") == {first: None, second: NAMES[2]}
    press(tab, "Escape")
    assert tab.locator("figure:has(:focus) .name").inner_text() == "=b.jpg"


def check_reloads_and_second_tabs(tab, first, second):
    tab.set_viewport_size({"width": min(WIDTHS), "height": 700})
    tab.reload()
    assert ticked(tab) == ["exclude", "relabel", "exclude"]
    other_tab = tab.context.new_page()
    other_tab.goto(tab.url)
    other_tab.check("#quality .exclude")
    other_tab.close()
    tab.wait_for_selector("#quality .exclude:checked")
    assert not tab.is_visible("#quality .edit")  # An unreadable image can only be left out.
    tab.click("#duplicate .enlarge")
    tab.click("#close")
    assert saved(tab, "classes") == {first: None, second: NAMES[2], "/x": None}


def check_tags(tab, first):
    assert ticked(tab) == []
    tab.check("#label .relabel")
    assert saved(tab, "tags") == {first: ""}
    tab.click("#label .edit")
    press(tab, "Tab", "Space", "Tab", "Space")
    assert saved(tab, "tags") == {first: f"{NAMES[1]};{NAMES[2]}"}
    assert_usable(tab)


def check_numbers(tab, first):
    tab.click("#label .edit")
    press(tab, "Control+a", "-", "e")
    assert tab.is_visible("#invalid") and saved(tab, "numbers") == {}
    assert_usable(tab)
    press(tab, "Control+a", *"-2.5e3")
    assert not tab.is_visible("#invalid")
    assert list(map(float, saved(tab, "numbers")[first].split(";"))) == [-2500, 2, 3]


def test_a_name_that_a_corrections_file_would_change_cannot_be_chosen():
    def choices(kind, *names):
        return AuditPage("photos", 0, [], kind, names).choices

    assert choices("classes", "a;b", "c ", "'=d", "\udcff", "=e") == ["a;b", "=e"]
    assert choices("tags", "a;b", "c") == choices("tags", "a ", "c") == []


def test_the_likeliest_findings_get_large_pictures_while_there_is_room(monkeypatch):
    monkeypatch.setattr(audit_page, "_MAX_DATA_BYTES", 700_000)
    sections = [
        Section(kind, kind, 4, [Card([image(f"{kind}{rank}", "a")], "", 1) for rank in range(4)])
        for kind in ("label", "outlier")
    ]
    data = AuditPage("photos", 8, sections, "classes", ["a"]).for_script()
    assert len(json.dumps(data)) < 701_000
    large = {x["name"]: x["large"] for x in data["images"].values() if "large" in x}
    assert {"label0", "outlier0"} <= large.keys() and "label3" not in large
    jpeg = base64.b64decode(large["label0"].partition(",")[2])
    assert Image.open(io.BytesIO(jpeg)).width > 400
