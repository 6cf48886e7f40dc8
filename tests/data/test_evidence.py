"""Tests that data with two readings stops the start, and that each offered setting works."""

import io
import itertools
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

import classifier
import forms
from classifier import cli
from classifier.data.splits import load_splits
from classifier.errors import UserError
from forms import flat, mask, png, put, save, table

PHOTOS = forms.of(forms.photos(), "train")
LABELS = {photo.name: photo.label for photo in PHOTOS}


def read(*overrides):
    keys = ["train_dataset={data_dir: data, validation_fraction: 0}", *overrides]
    return load_splits(classifier.load_config(None, keys).datasets)


def labels(*overrides):
    train = read(*overrides)["train"]
    return {Path(train.path(at)).name: train.label_text(at) for at in range(len(train))}


def offers(message, *overrides):
    """Expects an error that matches `message`, and returns the overrides that each line offers."""
    with pytest.raises(UserError, match=message) as stop:
        read(*overrides)
    lines = (line.partition("--set ")[2] for line in str(stop.value).splitlines())
    return [[*overrides, *shlex.split(x.replace(" --set ", " "))] for x in lines if x]


def by_site():
    save(PHOTOS, lambda p: f"data/{('north', 'south')[int(p.stem[1:]) % 2]}/{p.name}")


def a_list_for_each_class():
    for label in set(LABELS.values()):
        put(f"data/{label}.txt", "\n".join(p.name for p in PHOTOS if p.label == label))


UNUSED_FILES = {
    "by_class.json": lambda: json.dumps({"a": {"b": list(LABELS)}, "c": 1}),
    "export.xml": lambda: "".join(f"<photo file='{p.name}' is='{p.label}'/>" for p in PHOTOS),
    "notes.yaml": lambda: "".join(f"{p.stem}: {p.label}\n" for p in PHOTOS),
    "meta.csv": lambda: "file,dx,sex\n" + "".join(f"{n},{x},m\n" for n, x in LABELS.items()),
    "annotations.json": lambda: '{"images": [{"file_name": "p000.png"}, {"fi',
    "chosen.txt": lambda: "\n".join(list(LABELS)[:7]),
    "ant.txt": a_list_for_each_class,
    "cars.mat": lambda: savemat(
        "data/cars.mat", {"x": np.array(list(LABELS), object)}, do_compression=True
    ),
    "setid.mat": lambda: savemat("data/setid.mat", {"trnid": [1, 2, 3]}),
}


@pytest.mark.parametrize("name", UNUSED_FILES)
def test_an_unused_file_that_names_the_images_stops_the_start(name):
    by_site()
    if content := UNUSED_FILES[name]():
        put(f"data/{name}", content)
    *as_labels, as_it_is = offers(name)
    assert set(labels(*as_it_is).values()) == {"north", "south"}
    assert [labels(*keys) for keys in as_labels] == ([LABELS] if name == "meta.csv" else [])


def test_a_table_of_other_labels_for_one_folder_stops_the_start():
    save(PHOTOS, lambda p: f"data/{'leaves' if p.stem < 'p004' else 'spots'}/{p.name}")
    table(
        "data/t.csv",
        ["id", "stress", "age"],
        ([p.stem, n % 2, n] for n, p in enumerate(PHOTOS[:4])),
    )
    by_table, _ = offers("t.csv lists 4 of the images")
    assert sorted(labels(*by_table).values()) == ["0", "0", "1", "1"]


def test_a_file_for_each_image_stops_the_start_unless_it_repeats_the_label():
    forms.class_folders(PHOTOS)
    for photo in PHOTOS:
        put(f"data/{photo.label}/{photo.stem}.xml", f"<annotation>{photo.name} {photo.label}")
    assert labels() == LABELS
    for photo in PHOTOS:
        put(f"data/{photo.label}/{photo.stem}.xml", "<annotation><name>sick</name>")
    (as_it_is,) = offers("Pascal VOC")
    assert labels(*as_it_is) == LABELS


def test_the_usual_other_files_raise_no_alarm():
    forms.class_folders(PHOTOS)
    paths = [f"{p.label}/{p.name}" for p in PHOTOS]
    put("data/README.md", "\n".join(paths))
    put("data/LICENSE.txt", "\n".join(f"{path} CC-BY by someone, somewhere" for path in paths))
    put("data/classes.txt", "ant\nbee\nfly")
    put("data/label_map.json", '{"0": "ant", "1": "bee", "2": "fly"}')
    put("data/md5sums.txt", "\n".join(f"{n:032x}  {path}" for n, path in enumerate(paths)))
    put("data/files.txt", "\n".join(paths))
    table(
        "data/meta.csv",
        ["file", "dx", "sex"],
        ([n, x[0], ord(n[3]) % 2] for n, x in LABELS.items()),
    )
    table("data/corrections.csv", ["path", "action", "label"], ([x, "relabel", "a"] for x in paths))
    assert labels() == LABELS


def test_a_table_whose_label_is_unclear_still_gives_its_splits():
    photos = forms.photos()
    for number, photo in enumerate(photos):
        put(f"data/images/{photo.label}_{number}.png", photo.data)
        mask(f"data/annotations/trimaps/{photo.label}_{number}.png")
    rows = [(p.split, f"{p.label}_{n} {ord(p.label[0])} {n % 2} 1\n") for n, p in enumerate(photos)]
    put("data/annotations/trainval.txt", "".join(row for split, row in rows if split != "test"))
    put("data/annotations/test.txt", "".join(row for split, row in rows if split == "test"))
    put("data/annotations/list.txt", "#Image CLASS-ID\n#ID: 1:3\n" + "".join(x for _, x in rows))
    assert {name: x.class_counts() for name, x in read().items()} == {
        "train": [4] * 3,
        "test": [1] * 3,
    }
    table_keys = "train_dataset={data_dir: data/annotations/trainval.txt, label_column: column 2}"
    of_photos, _ = offers("fit the images of two folders", table_keys)
    assert all("/images/" in path for path in read(*of_photos)["train"].paths)


@pytest.mark.parametrize("place", ["{}/{}.bmp", "{}/{}_m.png", "{}/out_{}.png", "{}/maps/{}.png"])
def test_pairs_that_look_like_photos_and_masks_stop_with_a_pattern(place):
    forms.class_folders(PHOTOS)
    for photo in PHOTOS:
        mask("data/" + place.format(photo.label, photo.stem))
    without, as_it_is = offers("look like the masks")
    assert labels(*without) == LABELS
    assert read(*without).account.unused.keys() == {"in exclude"}
    assert len(read(*as_it_is)["train"]) == 2 * len(PHOTOS)


def test_photos_of_face_masks_and_drawings_are_no_masks():
    for number in range(5):
        put(f"data/mask/{number}.png", png(number))
        put(f"data/bare/{number}.png", png(9 + number))
        mask(f"drawings/mask/{number}.png", 9 + number)
        mask(f"drawings/hat/{number}.png", 20 + number)
    assert read()["train"].class_counts() == [5, 5]
    assert read("train_dataset.data_dir=drawings")["train"].class_counts() == [5, 5]


@pytest.mark.parametrize(
    ("pattern", "left"),
    [("*1.png", 8), ("ant/*", 6), ("*/ant/*", 6), ("data/ant/p00?.png", 6), ("*data*", 9)],
)
def test_a_pattern_matches_within_the_data(pattern, left):
    forms.class_folders(PHOTOS)
    assert len(labels(f"train_dataset.exclude='{pattern}'")) == left


@pytest.mark.parametrize(
    "place", ["{0[0]}{2}/{0}/{1}", "{3}/{0}/{1}", "train/{3}/{0}/{1}", "{3}/{2}{0[0]}0/{1}"]
)
def test_sub_folders_that_could_be_the_classes_stop_the_start(place):
    for number, p in enumerate(PHOTOS):
        initial = "ab"[p.label == "fly"]
        path = place.format(p.label, p.name, 0, ("art", "photo")[number // 3 % 2])
        put("data/" + (f"{initial}/{p.label}/{p.name}" if place.startswith("{0") else path), p.data)
    inner, grouped, as_it_is = offers("holds only sub-folders")
    assert len({(label, LABELS[name]) for name, label in labels(*inner).items()}) == 3
    assert labels(*grouped) == labels(*as_it_is) and read(*grouped)["train"].groups is not None


@pytest.mark.parametrize(
    "place",
    [
        "{0}/img{1}/{2}.png",
        "{0}/x{1}_png.rf.{3:032x}.png",
        "{0}/{1}_{2}.png",
        "{0}/aug_{3}_p{1}.png",
    ],
)
def test_the_copies_of_a_photo_stay_on_one_side_of_a_hold_out(place):
    photo_of = {}
    for number in range(90):
        change = ("original", "flipped", "rot90")[number % 3]
        name = place.format("ab"[number // 3 % 2], number // 3, change, number)
        put(f"data/{name}", png(number))
        photo_of[name] = number // 3
    for keys in ("validation_fraction: 0.3", "validation_fraction: 0.1, fold: [1, 3]"):
        splits = read(f"train_dataset={{{keys}}}")
        train, held = (
            {photo_of[x] for x in splits[name].names} for name in ("train", "validation")
        )
        assert train.isdisjoint(held) and len(held) > 3


def test_values_that_mean_no_label_are_no_class_unless_they_are_named():
    flat(PHOTOS, "data")
    given = list(zip(LABELS, ["0", "1", "Unlabeled", "-1"] * 3, strict=False))
    table("data/labels.csv", ["path", "label"], given)
    as_none, as_class, _ = offers("has the label -1")
    assert set(labels(*as_none).values()) == {"0", "1"}
    assert set(labels(*as_class).values()) == {"0", "1", "-1"}
    assert "rest" in labels(*as_none, "train_dataset.rename_labels={Unlabeled: rest}").values()


@pytest.mark.parametrize(
    ("codes", "classes"), [([0, 1, -1], ("0", "1")), ([1, -1, 1], ("-1", "1"))]
)
def test_minus_one_in_parquet_is_no_label_unless_the_classes_are_signs(codes, classes):
    columns = {"image": [p.data for p in PHOTOS], "label": codes * 3}
    forms.pq.write_table(forms.pa.table(columns), put("data/train.parquet", b""))
    assert read()["train"].class_names == classes


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (["corrected"], lambda p: [p.label]),
        (["annotation_id", "annotator", "choice"], lambda p: [1, 1, p.label]),
    ],
)
def test_two_columns_that_could_be_the_label_are_both_offered(header, row):
    flat(PHOTOS, "data")
    rows = ([p.name, "bee" if p is PHOTOS[0] else p.label, *row(p)] for p in PHOTOS)
    table("data/labels.csv", ["image", "label", *header], rows)
    other, first = offers(f"both label and {header[-1]}")
    assert labels(*other) == LABELS != labels(*first)


@pytest.mark.parametrize("name", ["Y", "label", "set"])
def test_a_tag_is_not_taken_for_another_kind_of_column(name):
    flat(PHOTOS, "data")
    marks = np.array([[n % 2, n // 2 % 2, n // 4 % 2] for n in range(1, 10)])
    table(
        "data/t.csv",
        ["file", "X", name, "Z"],
        ([n, *x] for n, x in zip(LABELS, marks, strict=True)),
    )
    keys = ["task=multilabel"] if name == "set" else offers("only yes and no")[0]
    train = read(*keys)["train"]
    assert (train.class_names, train.labels.tolist()) == (("X", name, "Z"), marks.tolist())


def test_a_models_own_answers_are_never_taken_for_labels_in_silence():
    flat(PHOTOS, "data")
    table(
        "data/answers.csv", ["path", "class_name", "probability"], ([*x, 1] for x in LABELS.items())
    )
    offers("the columns that `predict` writes")
    assert labels("train_dataset.data_dir=data/answers.csv") == LABELS


@pytest.mark.parametrize(
    ("place", "content", "name"),
    [
        ("labels/{}.txt", "0 0.5 0.5 0.1 0.1", "YOLO"),
        ("Annotations/{}.xml", "<annotation></annotation>", "Pascal VOC"),
        ("images/{}.json", '{"shapes": []}', "LabelMe"),
        ("imagelabels.mat", "", "imagelabels.mat is a MATLAB file"),
        ("labels.npy", "", "NumPy"),
        ("labels.yaml", json.dumps(LABELS), "labels.yaml is in a form"),
        ("README.md", "", "no table or file names that label any"),
    ],
)
def test_labels_in_a_format_that_is_not_read_are_refused_by_its_name(place, content, name):
    for photo in PHOTOS:
        put(f"data/images/{photo.name}", photo.data)
        put("data/" + place.format(photo.stem), content)
    offers(name)


@pytest.mark.parametrize(
    ("file", "name"), [("x.h5", "HDF5"), ("data_batch_1", "pickle"), ("a.nii.gz", "NIfTI")]
)
def test_images_in_a_format_that_is_not_read_are_refused_by_its_name(file, name):
    put(f"data/{file}", "x")
    for path in ("data", f"data/{file}"):
        offers(name, f"train_dataset.data_dir={path}")


def test_every_warning_of_check_is_in_its_json(capsys):
    flat(PHOTOS)
    rows = "".join(f"{p.name},{p.label}é\n" for p in PHOTOS)
    put("t.csv", ("path,label\n" + rows).encode("cp1252"))
    flags = ["--data_dir=t.csv", "--set=train_dataset.exclude=[gone.png]", "--output_format=json"]
    assert (
        cli.execute(cli.parse(["check", *flags, "--set=model.learning_rate.warmup_epochs=999"]))
        == 0
    )
    out, err = capsys.readouterr()
    shown = [line.removeprefix("warning: ") for line in err.splitlines() if "warning: " in line]
    assert json.loads(out)["warnings"] == shown and len(shown) > 3


def counts(*overrides):
    """Returns the number of images of each class, in each split."""
    return {
        name: dict(zip(examples.class_names, examples.class_counts(), strict=True))
        for name, examples in read(*overrides).items()
    }


def in_both_splits(**class_counts):
    return {"train": class_counts, "test": class_counts}


def fill(*parts, count=2):
    """Writes `count` images into each folder: `fill("a b", "c")` fills data/a/c and data/b/c."""
    for folder in itertools.product(*map(str.split, parts)):
        for _ in range(count):
            number = len(list(Path().rglob("*.png")))
            put(f"data/{'/'.join(folder)}/{number}.png", png(number))


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_split_folders_are_honoured_at_any_depth(depth):
    parts = ["art sketch", "cat dog"]
    parts.insert(depth, "train test")
    fill(*parts)
    inner, grouped, as_it_is = offers("holds only sub-folders")
    assert counts(*inner) == in_both_splits(cat=4, dog=4)
    assert counts(*as_it_is) == in_both_splits(art=4, sketch=4)
    assert len(set(read(*grouped)["train"].groups)) == 4


def test_a_test_folder_in_one_class_stops_and_in_every_class_is_a_split():
    fill("cat dog owl cat/test dog/blood_test")
    without, as_it_is = offers("folders called test,")
    assert counts(*without) == {"train": {"cat": 2, "dog": 4, "owl": 2}}
    assert counts(*as_it_is) == {"train": {"cat": 4, "dog": 4, "owl": 2}}
    shutil.rmtree("data/dog/blood_test")
    fill("dog owl", "test")
    assert counts() == in_both_splits(cat=2, dog=2, owl=2)


def test_classes_that_only_the_test_folders_have_are_offered():
    fill("bottle cable", "train/good test/good test/cut")
    inner, _, as_it_is = offers("holds only sub-folders")
    assert counts(*inner) == {"train": {"cut": 4, "good": 4}}
    assert counts(*as_it_is)["test"] == {"bottle": 4, "cable": 4}
    (of_test,) = offers("only the class good", "train_dataset.data_dir=data/bottle")
    assert counts(*of_test) == {"train": {"cut": 2, "good": 2}}


def test_a_stray_image_does_not_hide_the_sub_folders():
    fill("art sketch", "cat dog")
    fill("art sketch", count=1)
    inner, grouped, _ = offers("holds only sub-folders")
    assert counts(*inner) == {"train": {"cat": 4, "dog": 4}}
    assert len(set(read(*grouped)["train"].groups)) == 6


@pytest.mark.parametrize(
    "place", ["thumbnails/{1}", "{0}/thumbs/{1}", "thumbs/{0}/{1}", "{0}/{1}_thumb", "small/{1}"]
)
def test_thumbnails_are_left_out_or_asked_about(place):
    for photo in PHOTOS:
        image = Image.open(io.BytesIO(photo.data)).resize((48, 48), Image.Resampling.BICUBIC)
        image.save(put(f"data/{photo.label}/{photo.name}", b""))
        path = f"data/{place.format(photo.label, photo.stem)}.png"
        image.resize((16, 16)).save(put(path, b""))
    keys = [] if "thumb" in place else offers("look like the thumbnails")[0]
    assert labels(*keys) == LABELS


@pytest.mark.parametrize(("ending", "separator"), [("txt", " "), ("csv", ",")])
def test_celebas_numbered_partitions_are_its_splits(ending, separator):
    flat(PHOTOS, "data/Img")
    rows = [[name, (-1, 1)[n % 2], (-1, 1)[n % 4 > 0]] for n, name in enumerate(LABELS)]
    table("data/Anno/list_attr_celeba.csv", ["image_id", "Male", "Young"], rows)
    lines = [f"{name}{separator}{max(n - 3, 0) // 2}" for n, name in enumerate(LABELS)]
    header = ["image_id,partition"] if ending == "csv" else []
    put(f"data/Eval/list_eval_partition.{ending}", "\n".join(header + lines))
    sizes = {"train": 5, "validation": 2, "test": 2}
    assert {k: len(x) for k, x in read("train_dataset.label_column=Male").items()} == sizes
    put("data/Anno/identity.txt", "".join(f"{x} {n % 2}\n" for n, x in enumerate(LABELS)))
    for keys in offers("identity.txt lists"):
        assert {name: len(examples) for name, examples in read(*keys).items()} == sizes
    put("data/Anno/identity.txt", "".join(f"{x} {n // 3}\n" for n, x in enumerate(LABELS)))
    by_identity, _ = offers(r"splits \(.*\) go unused")
    assert counts(*by_identity) == {"train": {"0": 3, "1": 3, "2": 3}}


def test_other_numbered_splits_name_their_own_table_and_a_setting():
    forms.table_above_one_folder(PHOTOS)
    table("data/sets.csv", ["file", "split"], ([x, n // 6] for n, x in enumerate(LABELS)))
    (keys,) = offers(r"sets\.csv:2: the split '0'")
    assert [len(examples) for examples in read(*keys).values()] == [6, 3]


def test_a_few_cvat_tags_do_not_override_the_shapes():
    flat(PHOTOS, "data/images")
    tags = ["<tag label='dark'/>", "<tag label='blurry'/>", *[""] * 7]
    images = (
        f"<image name='{photo.name}'><box label='{photo.label}'/>{tag}</image>"
        for photo, tag in zip(PHOTOS, tags, strict=True)
    )
    put("data/annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    offers("label_column to one of tags, shapes")
    assert labels("train_dataset.label_column=shapes") == LABELS
    (as_it_is,) = offers("7 of its 9 images would go unused", "train_dataset.label_column=tags")
    assert counts(*as_it_is) == {"train": {"blurry": 1, "dark": 1}}


def test_annotations_without_an_extension_are_no_class_and_unused_splits_are_named(caplog):
    save(PHOTOS, lambda p: f"data/Images/{p.label}/{p.name}")
    for photo in PHOTOS:
        put(f"data/Annotation/{photo.label}/{photo.stem}", f"<annotation>{photo.label}")
    savemat("data/test_list.mat", {"file_list": np.array(list(LABELS)[:3], object)})
    put("data/image_class_labels.txt", "".join(f"{n} {n % 3}\n" for n in range(9)))
    (as_it_is,) = offers("image_class_labels.txt, test_list.mat may hold")
    assert labels(*as_it_is) == LABELS
    assert "the splits that test_list.mat may give are not used" in caplog.text


def test_a_table_that_fits_two_folders_offers_each():
    flat(PHOTOS, "data/cropped")
    flat(PHOTOS, "data/raw")
    table("data/labels.csv", ["file", "label"], LABELS.items())
    cropped, raw, _ = offers("fit the images of several folders")
    assert labels(*cropped) == labels(*raw) == LABELS
    assert all("/raw/" in path for path in read(*raw)["train"].paths)


def test_yolos_labels_in_split_folders_are_refused_by_name():
    for photo in forms.photos():
        put(f"data/{photo.split}/images/{photo.name}", photo.data)
        put(f"data/{photo.split}/labels/{photo.stem}.txt", "0 .5 .5 .2 .2")
    assert offers("YOLO's detection format") == []


def test_a_column_of_corrections_with_empty_cells_is_offered_with_a_setting_that_works():
    flat(PHOTOS, "data")
    rows = ([name, "ant", label if label != "fly" else ""] for name, label in LABELS.items())
    table("data/labels.csv", ["image", "label", "corrected"], rows)
    assert counts(*offers("both label and corrected")[0]) == {"train": {"ant": 3, "bee": 3}}


def test_the_layouts_line_says_what_gave_the_labels_and_splits():
    fill("train", "cat dog", count=3)
    put("data/train/to sort/a.png", png(99))
    table("data/train/cat/boxes.csv", None, [["0.png", 1, 2], ["1.png", 3, 4]])
    assert counts() == {"train": {"cat": 3, "dog": 3}}
    assert list(read().account.layouts.values()) == ["class folders in train"]
    by_pattern = read("train_dataset.label_pattern=([^/]+)/[^/]+$")
    assert list(by_pattern.account.layouts.values()) == ["label_pattern in train"]


def test_another_version_of_a_tables_folder_or_a_link_to_it_is_no_second_reading():
    for version in ("v1", "v2"):
        for number in range(8):
            mask(f"{version}/{number}.png")
        put(f"{version}/t.csv", "path,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(8)))
    Path("images").symlink_to("v2")
    assert len(read("train_dataset.data_dir=v2/t.csv")["train"]) == 8
