import colorsys
import io

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from classifier.config.augmenter import AUGMENTERS
from classifier.data.augment import policies
from classifier.data.augment.mixing import mix
from classifier.data.augment.transforms import augment, crop_draws, random_crop
from classifier.data.images.tf_preprocessing import TfPreprocessing

ROWS, COLUMNS = np.mgrid[:40, :40]
PIXELS = np.stack([40 + ROWS * 4, 30 + COLUMNS * 5, 50 + ROWS + COLUMNS * 2], -1).astype("u1")
PHOTO = Image.fromarray(PIXELS)
KEYS = tf.cast(tf.range(400), tf.uint32)
STILL = {"name": "basic", "crop": 1, "shift": 0, "rotate": 0}


def augmented(image, keys=KEYS, **options):
    options = AUGMENTERS.parse(options)
    # The augmentation is traced without AutoGraph, as it is in the pipeline.
    function = tf.function(lambda images: augment(images, keys, options), autograph=False)
    return function(tf.constant(np.stack([image] * len(keys)))).numpy()


@pytest.mark.parametrize(
    ("name", "expected"),  # at level 0.75
    [
        ("AutoContrast", ImageOps.autocontrast(PHOTO)),
        ("Equalize", ImageOps.equalize(PHOTO)),
        ("Invert", ImageOps.invert(PHOTO)),
        ("Posterize", ImageOps.posterize(PHOTO, 3)),
        ("Solarize", ImageOps.solarize(PHOTO, 192)),
        ("Color", ImageEnhance.Color(PHOTO).enhance(1.45)),
        ("Contrast", ImageEnhance.Contrast(PHOTO).enhance(1.45)),
        ("Brightness", ImageEnhance.Brightness(PHOTO).enhance(1.45)),
        ("Sharpness", ImageEnhance.Sharpness(PHOTO).enhance(1.45)),
        ("Rotate", PHOTO.rotate(22.5)),
    ],
)
def test_a_policys_operations_agree_with_pillow(name, expected):
    found = policies.operations(AUGMENTERS.parse("randaugment"))[name](
        tf.constant(PIXELS), tf.constant(0.75), tf.constant(1.0)
    )
    inner = slice(7, -7) if name == "Rotate" else slice(None)  # Garden mirrors into the corners
    assert np.abs(found.numpy().astype(int) - expected)[inner, inner].mean() < 1.5


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_a_policys_moves_and_tables_are_gardens(sign):
    from official.vision.ops import augment as garden

    image, grey = tf.constant(PIXELS[:30]), [128] * 3
    expected = {
        "Rotate": garden.wrapped_rotate(image, sign * 15, grey),
        "ShearX": garden.shear_x(image, sign * 0.15, grey),
        "ShearY": garden.shear_y(image, sign * 0.15, grey),
        "TranslateX": garden.translate_x(image, sign * 9, grey),
        "TranslateY": garden.translate_y(image, sign * 6.75, grey),
        "SolarizeAdd": garden.solarize_add(image, 55),
    }
    table = policies.operations(AUGMENTERS.parse("randaugment"))
    for name, result in expected.items():
        np.testing.assert_array_equal(table[name](image, tf.constant(0.5), sign), result, name)


@pytest.mark.parametrize(
    ("sides", "is_filtered"), [((20, 20), False), ((10, 10), True), ((40, 10), True)]
)
def test_a_random_part_is_filtered_once_a_side_shrinks_by_well_over_two(sides, is_filtered):
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    found = TfPreprocessing((*sides, 3), (0,), (1,)).crop_of(noise, lambda _: [0, 0, 40, 40])
    how = Image.Resampling.BILINEAR if is_filtered else Image.Resampling.BOX
    expected = Image.fromarray(noise).resize(sides[::-1], how)
    assert np.abs(found.numpy().astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("name", "channels"), [("randaugment", 3), ("autoaugment", 3), ("trivialaugment", 1)]
)
@pytest.mark.slow
def test_a_policy_follows_each_images_own_key(name, channels):
    results = augmented(
        PIXELS[:30, :, :channels], tf.concat([KEYS[:40], KEYS[:40][::-1]], 0), name=name
    )
    np.testing.assert_array_equal(results[:40], results[40:][::-1])
    assert len({result.tobytes() for result in results}) > 20


def test_randaugment_draws_its_layers_evenly_at_its_magnitude():
    options = AUGMENTERS.parse({"name": "randaugment", "num_layers": 3, "magnitude": 4})
    choices, levels = policies._draw(KEYS, options, list(policies.operations(options)))
    assert choices.shape == (400, 3) and np.allclose(levels, 0.4)
    assert scipy.stats.chisquare(np.bincount(np.ravel(choices), minlength=14)).pvalue > 0.01


def test_colour_jitter_and_hue_stay_in_their_ranges():
    greys = augmented(np.full((2, 2, 1), 100, "u1"), **STILL, color_jitter=0.3)
    assert (greys.min(), greys.max()) == pytest.approx((70, 130), abs=1)
    turned = augmented(np.full((1, 1, 3), (0, 200, 0), "u1"), **STILL, hue=30)
    hues = [360 * colorsys.rgb_to_hsv(*pixel.astype(float))[0] for pixel in turned[:, 0, 0]]
    assert (min(hues), max(hues)) == pytest.approx((90, 150), abs=1)


def test_erasing_paints_one_rectangle_with_its_chance():
    erased = augmented(np.zeros((40, 40, 1), "u1"), **STILL, erase=0.25)[..., 0] == 128
    areas = erased.mean(axis=(1, 2))
    assert (areas > 0).mean() == pytest.approx(0.25, abs=0.06) and areas.max() < 0.36
    np.testing.assert_array_equal(erased, erased.any(2)[:, :, None] & erased.any(1)[:, None, :])


def test_a_resized_crop_takes_its_share_of_the_full_image():
    crop = tf.function(lambda key: random_crop([300, 400], crop_draws(key), 0.2))
    tops, lefts, heights, widths = np.transpose([crop(key) for key in KEYS])
    assert min(*tops, *lefts) == 0 and (max(tops + heights), max(lefts + widths)) == (300, 400)
    random = np.random.default_rng(0)  # Inception's definition: draw again until it fits
    shares, aspects = random.uniform(0.2, 1, 50_000), (4 / 3) ** random.uniform(-1, 1, 50_000)
    fits = (120_000 * shares / aspects <= 300**2) & (120_000 * shares * aspects <= 400**2)
    assert scipy.stats.kstest(heights * widths / 120_000, shares[fits]).pvalue > 0.01
    assert scipy.stats.kstest(widths / heights, aspects[fits]).pvalue > 0.01
    assert (widths / heights).min() > 0.74 and (widths / heights).max() < 1.35


def test_a_panorama_still_gives_a_crop_of_the_least_area():
    for key in KEYS[:20]:
        top, left, height, width = random_crop([10, 400], crop_draws(key), 0.5).numpy()
        assert (top, height) == (0, 10) and 200 <= width <= 400 - left


def test_a_centre_crop_is_pillows():
    found = TfPreprocessing((10, 20, 3), (0,), (1,), 0.8).from_pixels(tf.constant(PIXELS[None]))[0]
    expected = PHOTO.crop((4, 12, 36, 28)).resize((20, 10), Image.Resampling.BILINEAR)
    assert np.abs(found.numpy().astype(int) - expected).max() <= 1


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixing_gives_each_label_the_share_of_its_pixels(kind):
    labels = np.arange(400) % 2
    images = np.ones((400, 64, 64, 1), "u1") * (200 * labels).astype("u1")[:, None, None, None]
    mixed = mix({"images": images, "labels": labels, "keys": KEYS}, AUGMENTERS.parse({kind: 2}))
    own, pixels = mixed["own_shares"].numpy(), mixed["images"].numpy()
    np.testing.assert_array_equal(mixed["other_labels"], 1 - labels)
    np.testing.assert_allclose(
        pixels.mean(axis=(1, 2, 3)), 200 * np.where(labels, own, 1 - own), atol=0.51
    )
    assert scipy.stats.kstest(own, "beta", (2, 2)).pvalue > 0.01
    assert (set(np.unique(pixels)) == {0, 200}) == (kind == "cutmix")


@pytest.mark.parametrize("orientation", [1, 3])
def test_a_part_of_a_large_jpeg_is_pillows_crop(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    large = PHOTO.resize((400, 320), Image.Resampling.BILINEAR)
    large.rotate(180 * (orientation == 3)).save(jpeg := io.BytesIO(), "JPEG", exif=exif)

    def lower_right(sides):
        return tf.concat([sides // 2, sides // 2], 0)

    found = TfPreprocessing((10, 10, 3), (0,), (1,)).crop_of(jpeg.getvalue(), lower_right)
    expected = large.crop((200, 160, 400, 320)).resize((10, 10), Image.Resampling.BILINEAR)
    assert np.abs(found.numpy().astype(int) - expected).mean() < 1.5


def test_cutout_paints_a_square_of_its_size():
    options = {"operations": "Cutout", "num_layers": 1, "magnitude": 5, "cutout_pixels": 8}
    painted = augmented(np.zeros((40, 40, 1), "u1"), name="randaugment", **options) == 128
    areas = painted.sum(axis=(1, 2, 3))
    assert np.median(areas) == areas.max() == 64 and areas.min() >= 16
    assert len({image.tobytes() for image in painted}) > 300


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"flip": True, "color_jitter": 0.3, "hue": 20, "erase": 0.5, "mixup": 1, "cutmix": 1},
        pytest.param({"name": "randaugment", "magnitude_std": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_steps_bytes_are_the_same_at_every_split_of_the_batch(options):
    options, random = AUGMENTERS.parse(options), np.random.default_rng(0)
    images = random.integers(0, 256, (24, 50, 50, 3), np.uint8)

    @tf.function(autograph=False)
    def share(images, keys):
        return mix(
            {"images": augment(images, keys, options), "keys": keys, "labels": keys}, options
        )

    for keys in random.integers(0, 2**32, (8, 24), np.uint32):
        whole = share(images, keys)
        for size in (2, 4, 6, 12) if options.mixes else (1,):
            shares = [share(images[i : i + size], keys[i : i + size]) for i in range(0, 24, size)]
            for name, values in whole.items():
                np.testing.assert_array_equal(np.concatenate([s[name] for s in shares]), values)
