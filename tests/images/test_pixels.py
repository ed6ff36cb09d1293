"""Deep, signed and float images, and every format that Pillow decodes."""

import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import toy
from ffscil.errors import UserError
from ffscil.images import cache
from ffscil.images.dataset import load_dataset
from ffscil.images.decoding import PixelRange
from ffscil.settings import DataSettings

PLACES = [(split, name, at) for split, count in (("train", 3), ("test", 1)) for name in "abc" for at in range(count)]


def load(path, **settings):
    return load_dataset("folder", path, DataSettings(image_side=32, **settings))


def write(root, save, colour=False):
    """Has `save` store pictures that span 0 to 255, and gives each one's pixels by its path without the suffix."""
    random, pictures = np.random.default_rng(0), {}
    for split, name, at in PLACES:
        picture = random.integers(256, size=(32, 32, 3 if colour else 1)).astype(float)
        picture[0, :2] = [[0], [255]]
        (root / split / name).mkdir(parents=True, exist_ok=True)
        save(stem := root / split / name / str(at), picture.squeeze())
        pictures[str(stem)] = np.broadcast_to(picture, (32, 32, 3))
    return pictures


def worst_error(dataset, pictures):
    source = dataset.train.images
    rows = {path.rpartition(".")[0]: row for row, path in enumerate(source.paths)}
    return max(np.abs(source.read(np.array([rows[stem]]))[0] - picture).max() for stem, picture in pictures.items())


def tiff(dtype, offset, step, planar=False, **options):
    def save(stem, picture):
        values = (offset + step * picture).astype(dtype)
        options["photometric"] = "rgb" if values.ndim == 3 else "minisblack"
        if planar:
            values, options["planarconfig"] = np.moveaxis(values, 2, 0), "separate"
        tifffile.imwrite(f"{stem}.tif", values, **options)

    return save


def encoded(suffix, encode, step=4):
    return lambda stem, picture: stem.with_suffix(suffix).write_bytes(encode((picture * step).astype(np.uint16)))


def netpbm(values):
    return (b"P6" if values.ndim == 3 else b"P5") + b" 32 32 65535\n" + values.astype(">u2").tobytes()


SAVED = {
    "float": tiff("f4", 0, 1 / 255),
    "tiny doubles": tiff("f8", -1e-9, 1e-11),
    "half floats": tiff("f2", -1, 1 / 128),
    "offset": tiff("u2", 30000, 2, compression="lzw"),
    "signed": tiff("i2", -1024, 8, byteorder=">"),
    "big-endian": tiff("f4", 0, 1, byteorder=">", compression="zlib"),
    "signed bytes": tiff("i1", -128, 1),
    "32-bit": tiff("u4", 2**31 - 1000, 1000),
    "signed 32-bit": tiff("i4", -(10**9), 10**6),
    "10-bit PNG": encoded(".png", imagecodecs.png_encode),
    "JPEG 2000": encoded(".jp2", lambda values: imagecodecs.jpeg2k_encode(values, level=0)),
    "netpbm": encoded(".pnm", netpbm),
}


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("kind", SAVED)
def test_deep_images_equal_their_8_bit_pictures(tmp_path, kind, colour):
    pictures = write(tmp_path, SAVED[kind], colour)
    dataset = load(tmp_path)
    assert worst_error(dataset, pictures) == 0
    assert all("scaled from black to white" in note for note in dataset.notes)


@pytest.mark.parametrize(("bits", "dtype"), [(16, ">i2"), (32, ">i4"), (-32, ">f4"), (-64, ">f8")])
def test_fits(tmp_path, bits, dtype):
    def save(stem, picture):
        cards = {"SIMPLE": "T", "BITPIX": bits, "NAXIS": 2, "NAXIS1": 32, "NAXIS2": 32}
        header = "".join(f"{key:8}= {value:>20}".ljust(80) for key, value in cards.items()) + "END"
        values = (picture[::-1] * 4 - 500).astype(dtype)  # the bottom row comes first
        stem.with_suffix(".fits").write_bytes(header.ljust(2880).encode() + values.tobytes())

    pictures = write(tmp_path, save)
    assert worst_error(load(tmp_path), pictures) == 0


@pytest.mark.parametrize("step", [4, 257])
@pytest.mark.parametrize("options", [{"planar": True}, {"planar": True, "compression": "lzw"}, {"tile": (16, 16)}])
def test_planes_and_tiles(tmp_path, options, step):
    pictures = write(tmp_path, tiff("u2", 0, step, **options), colour=True)
    assert worst_error(load(tmp_path), pictures) == 0


@pytest.mark.parametrize("save", [tiff("u2", 0, 257), tiff("f4", 0, 1), encoded(".png", imagecodecs.png_encode, 257)])
def test_images_that_fill_their_default_range_keep_the_hash_of_their_files(tmp_path, save):
    pictures = write(tmp_path, save)
    dataset = load(tmp_path)
    assert worst_error(dataset, pictures) == 0 and not dataset.notes
    assert dataset.train.images.fingerprint() == dataset.train.images._hash_files()


@pytest.mark.parametrize("mark", [np.nan, np.inf, -9999, -3.4e38, 65535])
def test_marks_for_missing_data_leave_the_range_alone(tmp_path, mark):
    def save(stem, picture):
        values = picture.astype("f4") / 255
        values[20:] = mark
        picture[20:] = 255 if mark > 0 else 0
        tifffile.imwrite(f"{stem}.tif", values)

    pictures = write(tmp_path, save)
    assert (dataset := load(tmp_path)).provenance == {"pixel_range": [0, 1]} and worst_error(dataset, pictures) == 0


@pytest.mark.parametrize("split", ["train", "test"])
def test_one_stray_image_leaves_the_range_alone_and_is_named(tmp_path, split):
    write(tmp_path, tiff("u2", 100, 1))
    tifffile.imwrite(tmp_path / split / "a/stray.tif", np.arange(0, 65536, 64, "u2").reshape(32, 32))
    dataset = load(tmp_path)
    low, high = dataset.provenance["pixel_range"]
    assert (low, high) == (100 if split == "test" else 0, 355)
    assert "1 images have values far outside" in dataset.notes[1] and "stray.tif" in dataset.remarks[-1]


def test_a_brighter_class_is_no_stray_and_test_images_have_no_say(tmp_path):
    offsets = {("train", "c"): 5000, ("test", "c"): 5100}
    write(tmp_path, lambda stem, picture: tiff("u2", offsets.get(stem.parts[-3:-1], 100), 1)(stem, picture))
    assert load(tmp_path).provenance == {"pixel_range": [100, 5255]}


def test_a_set_range_is_used_and_flat_images_are_warned_of(tmp_path):
    pictures = write(tmp_path, tiff("u2", 0, 2))
    auto, halved, flat = (load(tmp_path, pixel_range=text) for text in ("auto", "0, 1020", "0,65535"))
    assert worst_error(auto, pictures) == 0
    assert worst_error(halved, {stem: picture / 2 for stem, picture in pictures.items()}) == 0.5
    assert flat.notes == ("12 of 12 images come out nearly flat.",)
    assert len({dataset.fingerprint() for dataset in (auto, halved, flat)}) == 3


@pytest.mark.parametrize("text", ["", "5", "1,1", "9,1", "0,inf", "nan,1", "a,b", "0,1,2", "-1e308,1e308"])
def test_a_bad_range_is_refused(tmp_path, text):
    with pytest.raises(UserError, match=r"data\.pixel_range is"):
        load(tmp_path, pixel_range=text)


def test_masks_and_stacks_are_warned_of(tmp_path):
    write(tmp_path, lambda stem, picture: tifffile.imwrite(f"{stem}.tif", np.stack([picture > 99] * 2).astype("u1")))
    flat, stacks = load(tmp_path).notes
    assert flat.startswith("12 of 12 images come out nearly flat") and stacks.startswith("12 files hold several frames")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_are_turned_upright_as_others_are(tmp_path, orientation):
    picture = np.random.default_rng(0).integers(256, size=(32, 40, 3), dtype="u1")
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(picture).save(tmp_path / "plain.png", exif=exif)
    tifffile.imwrite(tmp_path / "deep.tif", picture / 255, photometric="rgb", extratags=[(0x0112, "H", 1, orientation)])
    deep = cache.decode(tmp_path / "deep.tif", 32, PixelRange(0, 1))
    assert np.array_equal(deep, cache.decode(tmp_path / "plain.png", 32))


@pytest.mark.parametrize("channels", [2, 4])
def test_deep_transparency_becomes_white(tmp_path, channels):
    values = np.full((32, 32, channels), 400, "u2")
    values[:16, :, -1], values[16:, :, -1] = 0, 65535
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    pixels = cache.decode(tmp_path / "a.png", 32, PixelRange(0, 1020))
    assert (pixels[:16] == 255).all() and (pixels[16:] == 100).all()


def test_many_channels_are_refused_by_name(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((32, 32, 7), "u2"), photometric="minisblack", planarconfig="contig")
    with pytest.raises(UserError, match="7 channels"):
        cache.decode(tmp_path / "a.tif", 32)


@pytest.mark.parametrize("suffix", [".jp2", ".pnm", ".tga", ".pcx", ".sgi", ".dib"])
def test_whatever_pillow_decodes_is_used(tmp_path, suffix):
    pictures = write(
        tmp_path, lambda stem, picture: Image.fromarray(picture.astype("u1")).save(f"{stem}{suffix}"), True
    )
    assert not (dataset := load(tmp_path)).skipped and worst_error(dataset, pictures) == 0


@pytest.mark.parametrize("suffix", [".png", ".webp", ".jpg"])
def test_damaged_exif_data_does_no_harm(tmp_path, suffix):
    image = toy.picture((99, 99, 99), np.random.default_rng(0))
    image.save(path := tmp_path / f"a{suffix}", exif=b"Exif\0\0camera-note")
    assert np.array_equal(cache.decode(path, 32), np.asarray(Image.open(path)))


@pytest.mark.parametrize("suffix", [".hash", ".summaries"])
@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"0" * 32, b"[]"])
def test_a_damaged_cache_file_is_computed_again(tmp_path, suffix, damage):
    write(tmp_path, tiff("u2", 0, 2))
    fingerprint = (dataset := load(tmp_path)).fingerprint()
    dataset.train.images._cache.with_suffix(suffix).write_bytes(damage)
    assert load(tmp_path).fingerprint() == fingerprint


def test_predict_uses_the_runs_scale_or_the_default_where_it_has_none(cli, tmp_path):
    colours = dict(zip("abc", np.eye(3), strict=True))
    save = tiff("u2", 300, 0.25)
    write(tmp_path / "data", lambda stem, picture: save(stem, picture * colours[stem.parent.name]), colour=True)
    words = ["--method", "fed-ncm", "--profile", "demo", "--dataset", "folder", "--shots", 1, *toy.flags(toy.NETWORKS)]
    assert cli("run", *words, "--data", tmp_path / "data", "--results", tmp_path)[0] == 0
    (path,) = tmp_path.glob("fed-ncm*/record.json")
    tests = sorted(tmp_path.glob("data/test/*/*"))
    code, out, err = cli("predict", path.parent, *tests)
    assert code == 0 and [line[-1] for line in out.splitlines()[1:]] == list("abc") and "flat" not in err

    record = json.loads(path.read_text())
    assert record["provenance"].pop("pixel_range") == [300, 363]
    path.write_text(json.dumps(record))
    code, out, err = cli("predict", path.parent, *tests)
    assert (code, out) == (2, "") and "comes out nearly black" in err
