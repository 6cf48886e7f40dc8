"""Tests DICOM, and TIFF with many bands or with signed or real values."""

import base64
import io
import re
import shlex
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
import yaml
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_modality_lut, apply_voi_lut, pixel_array

import classifier
import support
from classifier.data import samples
from classifier.data.images import formats
from classifier.data.images.rasters import PixelOptions
from classifier.errors import UserError
from classifier.serving.server import requests
from support import load

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
RANDOM = np.random.default_rng(0)


def pixels_of(data, **options):
    with formats.decoders_prepared():
        return np.asarray(Image.open(io.BytesIO(formats.check(data, PixelOptions(**options))[3])))


def scaled(values, black, white):
    return np.rint(255 * np.clip((values.astype(float) - black) / (white - black), 0, 1))


def dicom(values, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    file.set_pixel_data(values, tags.pop("PhotometricInterpretation", "MONOCHROME2"), 12)
    file.file_meta.TransferSyntaxUID = tags.pop("syntax", pydicom.uid.ExplicitVRLittleEndian)
    file.update(tags)
    file.save_as(data := io.BytesIO(), enforce_file_format=True)
    return data.getvalue()


def tiff(values, **options):
    tifffile.imwrite(data := io.BytesIO(), values, **options)
    return data.getvalue()


def write(make, ending, count=6):
    for number in range(2 * count):
        Path(f"data/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        Path(f"data/{'ab'[number % 2]}/{number}.{ending}").write_bytes(make(number))


def trained_on(**keys):
    examples = load(data_dir="data", validation_fraction=0, **keys)["train"]
    files = samples.files_of(examples, np.arange(len(examples)))
    return dict(zip(examples.names, (Image.open(io.BytesIO(x)) for x in files), strict=True))


def proposed(stop):
    words = shlex.split(str(stop.value).splitlines()[-1])
    pairs = (word.removeprefix("train_dataset.").split("=") for word in words if "=" in word)
    return {key: yaml.safe_load(value) for key, value in pairs}


@pytest.mark.parametrize(
    "name",
    ["", "_implicit", "_bigendian", "_padded", "_RLE", "_jp2klossless", "_jpeg_ls_lossless"],
)
def test_pydicoms_scan_in_each_encoding_is_its_window(name):
    plain = pydicom.dcmread(SAMPLES / "MR_small.dcm")
    shown = apply_voi_lut(apply_modality_lut(plain.pixel_array, plain), plain)
    found = pixels_of((SAMPLES / f"MR_small{name}.dcm").read_bytes())
    np.testing.assert_array_equal(found[..., 0], scaled(shown, -(2**15), 2**15 - 1))


@pytest.mark.parametrize("name", ["SC_rgb_rle_2frame", "SC_rgb_jpeg_dcmtk", "examples_ybr_color"])
def test_a_colour_file_gives_its_first_frame_in_rgb(name):
    expected = pixel_array(SAMPLES / f"{name}.dcm", index=0)
    np.testing.assert_array_equal(pixels_of((SAMPLES / f"{name}.dcm").read_bytes()), expected)


@pytest.mark.parametrize("inverts", [False, True])
@pytest.mark.parametrize("is_lossless_jpeg", [False, True])
def test_a_rescaled_window_follows_the_standards_formula(inverts, is_lossless_jpeg):
    values = RANDOM.integers(0, 4096, (20, 30), np.uint16)
    tags = {"RescaleSlope": 0.5, "RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 400}
    tags["PhotometricInterpretation"] = "MONOCHROME1" if inverts else "MONOCHROME2"
    if is_lossless_jpeg:
        frame = imagecodecs.jpeg8_encode(values, lossless=True, predictor=1, bitspersample=12)
        tags |= {"syntax": pydicom.uid.JPEGLosslessSV1, "PixelData": encapsulate([frame])}
    data, units = dicom(values, **tags), values * 0.5 - 1024
    for options, ends in (({}, (-160, 239)), ({"value_range": (-1000, 400)}, (-1000, 400))):
        expected = scaled(units, *(ends[::-1] if inverts else ends))
        assert np.abs(pixels_of(data, **options)[..., 0] - expected).max() <= 1


def test_an_enhanced_file_has_its_window_in_a_sequence():
    window, group = pydicom.Dataset(), pydicom.Dataset()
    window.WindowCenter, window.WindowWidth, group.FrameVOILUTSequence = 500.5, 1001, [window]
    values = RANDOM.integers(0, 2000, (3, 8, 9), np.uint16)
    found = pixels_of(dicom(values, SharedFunctionalGroupsSequence=[group]))
    assert np.abs(found[..., 0] - scaled(values[0], 0, 1000)).max() <= 1


BANDS = RANDOM.integers(0, 4000, (20, 24, 13), np.uint16)
FIRST = np.moveaxis(BANDS, 2, 0)
GREY = {"photometric": "minisblack"}


@pytest.mark.parametrize(
    "data",
    [
        tiff(BANDS, planarconfig="contig", **GREY),
        tiff(BANDS, planarconfig="contig", compression="lzw", predictor=True, **GREY),
        tiff(FIRST, planarconfig="separate", tile=(16, 16), compression="zstd", **GREY),
        tiff(BANDS.astype(">i4"), planarconfig="contig", bigtiff=True, **GREY),
        tiff(BANDS.astype("f4"), planarconfig="contig", compression="zlib", predictor=3, **GREY),
        tiff(BANDS),
        tiff(FIRST),
        tiff(FIRST, imagej=True),
        tiff(np.stack([FIRST, FIRST // 2], 1), ome=True, metadata={"axes": "CZYX"}),
    ],
    ids=range(9),
)
def test_bands_are_the_same_however_a_tiff_stores_them(data):
    found = pixels_of(data, bands=(4, 3, 2), value_range=(100, 3000))
    assert np.abs(found - scaled(BANDS[..., [3, 2, 1]], 100, 3000)).max() <= 1
    with pytest.raises(ValueError, match="has 13 bands"):
        pixels_of(data)


def test_pillow_logs_nothing_about_a_tiff_with_too_many_bands_for_it(caplog):
    write(lambda number: tiff(BANDS + number, planarconfig="contig", photometric="rgb"), "tif")
    with pytest.raises(UserError, match="The data suggests"):
        trained_on()
    assert not [record for record in caplog.records if record.name.startswith("PIL")]


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (lambda x: tiff(x, planarconfig="contig", **GREY), {"bands": [4, 3, 2]}),
        (lambda x: tiff(x[..., 0].astype("i2") - 1000), {}),
        (lambda x: tiff(x[..., 0] / 1e6), {}),
        (lambda x: dicom(x[..., 0].copy()), {}),
    ],
)
@pytest.mark.parametrize("on_bad_image", ["error", "skip"])
def test_unsettled_files_stop_with_values_that_use_the_whole_range(make, keys, on_bad_image):
    write(lambda number: make(BANDS + number), "tif")
    with pytest.raises(UserError, match="The data suggests") as stop:
        trained_on(on_bad_image=on_bad_image)
    assert proposed(stop).items() >= keys.items()
    pixels = np.asarray(trained_on(**proposed(stop))["a/0.tif"])
    assert pixels.min() < 15 and pixels.max() > 240 and np.isin(pixels, (0, 255)).mean() < 0.03


def test_missing_values_are_black_and_do_not_widen_the_proposed_range():
    values = np.float32(RANDOM.uniform(10, 20, (10, 10)))
    values[:3], values[3:5] = -9999, np.nan
    write(
        lambda n: tiff(values + (n / 99) * (values > 0), extratags=[(42113, "s", 0, "-9999")]),
        "tif",
    )
    with pytest.raises(UserError) as stop:
        trained_on()
    assert proposed(stop)["value_range"] == pytest.approx([10, 20], abs=1)
    assert not np.asarray(trained_on(value_range=[0, 20])["a/0.tif"])[:5].any()


@pytest.mark.parametrize("form", ["TIFF", "PNG"])
def test_a_fourth_band_that_is_never_opaque_is_not_taken_for_transparency(form):
    values = RANDOM.integers(10, 60, (12, 8, 8, 4), np.uint8)

    def make(number):
        Image.fromarray(values[number]).save(data := io.BytesIO(), form)
        return data.getvalue()

    write(make, form.lower())
    with pytest.raises(UserError, match=r"(?s)bands=\[1,2,3\].*bands=as_shown"):
        trained_on()
    for bands in ([1, 2, 3], [4, 1, 2]):
        found = trained_on(bands=bands)[f"a/0.{form.lower()}"]
        np.testing.assert_array_equal(found, values[0][..., np.array(bands) - 1])
    np.testing.assert_array_equal(trained_on(bands="as_shown")[f"a/0.{form.lower()}"], values[0])


def test_a_range_applies_to_all_sixteen_bits_of_a_png():
    found = pixels_of(imagecodecs.png_encode(BANDS[..., :3].copy()), value_range=(0, 510))
    assert np.abs(found - scaled(BANDS[..., :3], 0, 510)).max() <= 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"value_range": [0, 9]}, "value_range: is for DICOM, TIFF and 16-bit"),
        ({"bands": [4, 3, 2]}, "has 3 bands, but train_dataset.bands is"),
        ({"bands": [1, 2]}, "one band or three"),
        ({"bands": [1], "builder": "digits", "data_dir": None}, "bands: is for image files"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        load(**{"data_dir": str(support.write_photos("photos", count=2)), **keys})


def scan(number):
    values = np.random.default_rng(number).integers(0, 900, (16, 16), np.uint16)
    tags = {"PatientName": "Zyxwv^Utsrq", "PatientID": f"MRN4711{number // 4}", "WindowWidth": 2000}
    return dicom(values + 1000 * (number % 2), WindowCenter=1000, **tags)


def test_a_patient_is_on_one_side_of_a_hold_out_and_is_not_named():
    write(scan, "dcm", count=20)
    splits = load(data_dir="data", validation_fraction=0.3)
    train, held = ({int(Path(x).stem) // 4 for x in each.names} for each in splits.values())
    assert train.isdisjoint(held) and len(train | held) == 10
    assert "PatientID" in " ".join(splits.account.lines())
    assert "MRN" not in " ".join(splits["train"].groups)


CASES = {
    "dcm": (scan, []),
    "tif": (
        lambda number: tiff(BANDS // (1 + number % 2) + number, planarconfig="contig", **GREY),
        ["train_dataset.bands=[4, 3, 2]", "train_dataset.value_range=[0, 3000]"],
    ),
}


@pytest.mark.thorough(usual_cases=["dcm"])
@pytest.mark.slow
@pytest.mark.parametrize("ending", CASES)
def test_a_new_file_is_treated_as_in_training_and_no_tag_is_written(ending, monkeypatch, capfd):
    make, keys = CASES[ending]
    write(make, ending, count=10)
    support.train(*support.PHOTOS, "train_dataset.data_dir=data", *keys, exports=True)
    path, options = f"data/a/0.{ending}", support.config(*keys).train_dataset
    seen = trained_on(bands=options.bands, value_range=options.value_range)[f"a/0.{ending}"]
    for model in ("run", "run/export"):
        predictor = classifier.Predictor(model)
        of_file, of_pixels = predictor.predict([path, np.asarray(seen)])
        assert of_file["top_k"] == of_pixels["top_k"]
    body = b'{"instances": [{"b64": "%s"}]}' % base64.b64encode(Path(path).read_bytes())
    with formats.decoders_prepared():
        (served,) = requests.checked(
            requests.instances_of(body)[0], predictor.model.preprocessing.pixel_options
        )
    np.testing.assert_array_equal(Image.open(io.BytesIO(served)), seen)
    written = b"".join(support.snapshot("run").values()) + "".join(capfd.readouterr()).encode()
    assert b"Zyxwv" not in written and b"MRN4711" not in written

    code = re.search(r"(?s)```python(.*)```", Path("run/export/model_card.md").read_text())[1]
    shutil.copy(path, f"run/export/{'scan.dcm' if ending == 'dcm' else 'image.tif'}")
    monkeypatch.chdir("run/export")
    exec(code, names := {})
    assert np.abs(np.asarray(names["image"], int) - seen).max() <= 1
    assert names["outputs"]["probabilities"].numpy().max() == pytest.approx(
        of_file["probability"], abs=0.01
    )
