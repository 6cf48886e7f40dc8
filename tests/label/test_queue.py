"""Tests labelling from the tables that `predict` and `compare` write."""

import zipfile
from pathlib import Path

import pandas as pd
import pytest

import support
from classifier.workflows.label import choosing
from classifier.workflows.label.learning import Fit

RESULTS = pd.DataFrame(
    {
        "path": [f"photos/{number}.png" for number in range(5)],
        "id": None,
        "class_name": ["red", "green", None, "red", "blue"],
        "probability": [0.9, 0.5, None, 0.7, 0.4],
        "decision": None,
        "error": [None, None, "is not an image", None, None],
    }
)


def next_names(labelling, count=9):
    project = labelling.project
    screen = choosing.choose(count, project.snapshot(), project.pile, Fit(0), seed=0)
    return [Path(project.pile.paths[row]).stem for row in screen.chosen]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "spreadsheet", "elsewhere", "archive"])
def test_predictions_come_least_certain_first_and_are_not_labels(labelling, form):
    support.write_pile(count=5)
    Path("out").mkdir()
    table = {"jsonl": "r.jsonl", "parquet": "r.parquet", "elsewhere": "out/r.csv"}.get(
        form, "r.csv"
    )
    if form == "jsonl":
        RESULTS.to_json(table, orient="records", lines=True)
    elif form == "parquet":
        RESULTS.to_parquet(table)
    elif form == "spreadsheet":
        options = {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}
        RESULTS.assign(notes="check").to_csv(table, index=False, **options)
    elif form == "archive":
        with zipfile.ZipFile("all.zip", "w") as archive:
            for path in RESULTS["path"]:
                archive.write(path)
        RESULTS.assign(path="all.zip/" + RESULTS["path"]).to_csv(table, index=False)
    else:
        RESULTS.to_csv(table, index=False)
    pile = labelling.open(table).pile
    assert next_names(labelling) == ["4", "1", "3", "0"] and not labelling.labels()
    assert set(labelling.store.vocabulary.names) == {"red", "green", "blue"}
    assert pile.suggestions[pile.paths[pile.queue[0]]] == ("blue",)
    labelling.give({"photos/4.png": "green"})
    assert next_names(labelling, 2) == ["1", "3"]
    assert Path("labels.csv").read_text() == "path,label,source\nphotos/4.png,green,person\n"


def test_tags_are_ordered_by_their_least_certain_tag(labelling):
    support.write_pile(count=2)
    Path("r.csv").write_text(
        "path,id,class_names,probability_a,probability_b,decision,error\n"
        "photos/0.png,,,0.01,0.02,,\nphotos/1.png,,a;b,0.99,0.6,,\n"
    )
    pile = labelling.open("r.csv").pile
    assert next_names(labelling) == ["1", "0"] and labelling.store.vocabulary.has_tags
    assert sorted(pile.suggestions.values()) == [(), ("a", "b")]


def test_disagreements_keep_their_order_and_suggest_neither_answer(labelling):
    support.write_pile(count=3)
    Path("d.csv").write_text("path,old_class,new_class\nphotos/2.png,a,b\nphotos/0.png,c,a\n")
    assert not labelling.open("d.csv").pile.suggestions
    assert next_names(labelling) == ["2", "0"]
    assert set(labelling.store.vocabulary.names) == set("abc")


def test_results_that_lie_with_the_photos_never_label_them(labelling):
    support.write_pile(count=5)
    RESULTS.to_csv("r.csv", index=False)
    assert len(labelling.open("photos").pile) == 5 and not labelling.labels()


def test_paths_that_lead_to_two_piles_are_not_guessed(labelling):
    support.write_pile(count=5)
    support.write_pile("out/photos", count=5, seed=1)
    RESULTS.to_csv("out/r.csv", index=False)
    with pytest.raises(ValueError, match="may be under any of"):
        labelling.open("out/r.csv")
    pile = labelling.open("out/r.csv", None, "train_dataset.image_dir=out").pile
    assert all("/out/photos/" in path for path in pile.paths)
