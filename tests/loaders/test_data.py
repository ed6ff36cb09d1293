"""Data as people have it."""

import hashlib
import io
import pickle
import shutil
import tarfile
import threading
import unicodedata
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import toy
from ffscil.datasets import cifar100, cub200, miniimagenet
from ffscil.datasets.download import Archive
from ffscil.errors import UserError
from ffscil.images import cache
from ffscil.images.dataset import load_dataset
from ffscil.plan import plan_run
from ffscil.protocol.scenario import build_scenario
from ffscil.runs.record import read_record
from ffscil.settings import DataSettings

NAMES = ["ant", "café au lait", "zebra"]


def load(path, name="folder", **settings):
    return load_dataset(name, path, DataSettings(image_side=32, **settings))


def content(dataset):
    """Class names and pixels, as a run would see them."""
    return [
        (
            name,
            [
                part.images.read(np.flatnonzero(part.labels == label)).tobytes()
                for part in (dataset.train, dataset.test)
            ],
        )
        for label, name in enumerate(dataset.class_names)
    ]


@pytest.fixture
def clean(tmp_path):
    return toy.write_folders(tmp_path / "clean", NAMES, train=5, test=2)


def wrap(root):
    for split in ("train", "test"):
        (root / "export" / "v1").mkdir(parents=True, exist_ok=True)
        shutil.move(root / split, root / "export" / "v1")


def shout(root):
    for path in list(root.rglob("*.png")):
        path.rename(path.with_name(path.name.upper()))
    (root / "train").rename(root / "Train")
    (root / "test").rename(root / "VAL")


def litter(root):
    for name in (
        ".DS_Store",
        "train/ant/._train0.png",
        "train/ant/Thumbs.db",
        "__MACOSX/train/a.png",
        "train/.cache/a.png",
        "train/ant/notes.txt",
        "train/docs/a.txt",
        "README",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("junk")
    (root / "train" / "empty").mkdir()
    shutil.copy(root / "train/ant/train0.png", root / "preview.png")


def misname(root):
    for path, suffix in zip(sorted(root.glob("train/ant/*")), (".jpg", ".dat", ""), strict=False):
        path.rename(path.with_suffix(suffix))


def link(root):
    for name in ("train/ant", "test/zebra/test0.png"):
        (root / name).symlink_to(shutil.move(root / name, root.parent))


def decompose(root):
    (root / "train" / NAMES[1]).rename(root / "train" / unicodedata.normalize("NFD", NAMES[1]))


@pytest.mark.parametrize("mess", [wrap, shout, litter, misname, link, decompose])
def test_messy_folders_equal_a_clean_copy(clean, mess):
    expected = content(load(clean))
    mess(clean)
    assert content(load(clean)) == expected and [name for name, _ in expected] == NAMES


def test_what_is_skipped_is_listed(clean):
    litter(clean)
    skipped = {line.removeprefix(f"{clean}/").partition(" (")[0] for line in load(clean).skipped}
    assert skipped == {"README", "preview.png", "train/ant/notes.txt", "train/docs", "train/docs/a.txt", "train/empty"}


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_equals_its_folder(clean, kind):
    assert content(load(shutil.make_archive(clean, kind, clean.parent, clean.name))) == content(load(clean))


GREY = np.random.default_rng(0).integers(256, size=(40, 60), dtype=np.uint8)


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "CMYK", "16-bit", "rotated"])
def test_image_modes_equal_rgb(tmp_path, mode):
    Image.fromarray(GREY).convert("RGB").save(tmp_path / "plain.png")
    path = tmp_path / ("other.tiff" if mode == "CMYK" else "other.png")
    if mode == "16-bit":
        Image.fromarray(GREY.astype(np.uint16) * 257).save(path)
    elif mode == "rotated":
        (exif := Image.Exif())[0x0112] = 6
        Image.fromarray(GREY).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    else:
        Image.fromarray(GREY).convert(mode).save(path)
    assert np.array_equal(cache.decode(path, 32), cache.decode(tmp_path / "plain.png", 32))


@pytest.mark.parametrize("suffix", [".HEIC", ".heif", ".jpg"])
def test_a_phones_heic_photos_are_read_upright(clean, suffix):
    gradient = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None, None] * 4, (64, 64, 3))
    (exif := Image.Exif())[0x0112] = 6
    on_its_side = Image.fromarray(gradient).transpose(Image.Transpose.ROTATE_90)
    pillow_heif.from_pillow(on_its_side).save(path := clean / f"train/ant/photo{suffix}", exif=exif.tobytes())
    assert np.abs(cache.decode(path, 64).astype(int) - gradient).mean() < 3
    assert str(path) in load(clean).train.images.paths


def test_only_their_owner_reaches_cached_pixels_and_unpacked_archives(clean, tmp_path, monkeypatch):
    monkeypatch.setenv("FFSCIL_CACHE", str(tmp_path / "cache"))
    folders, archive = (
        [tmp_path / "cache/images", tmp_path / "cache/unpacked"],
        shutil.make_archive(clean, "zip", clean),
    )
    for _ in ("a new cache", "one that others could read"):
        content(load(archive))
        assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o700, 0o700]
        for folder in folders:
            folder.chmod(0o755)


def test_an_image_past_the_pixel_limit_is_refused(tmp_path):
    Image.new("1", (10_001, 10_000)).save(tmp_path / "huge.png")
    with pytest.raises(UserError, match="more than 100,000,000 pixels"):
        cache.decode(tmp_path / "huge.png", 32)


def test_the_cache_is_used_but_never_for_a_changed_file_or_a_torn_slot(clean, monkeypatch):
    before = content(dataset := load(clean))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "decode", None)
        assert content(load(clean)) == before
    store = dataset.train.images._cache.with_suffix(f".{dataset.train.images._pixels_key}")
    store.write_bytes(bytes(100) + store.read_bytes()[100:-7])
    assert content(load(clean)) == before
    shutil.copy(clean / "train/zebra/train0.png", clean / "train/ant/train0.png")
    assert content(load(clean))[0] != before[0]


def test_unsplit_folders_hold_out_the_same_disjoint_share(clean):
    dataset = load(clean / "train", test_share=0.4)
    assert [(part.labels == 0).sum() for part in (dataset.train, dataset.test)] == [3, 2]
    assert ((dataset.train.labels >= 0) != (dataset.test.labels >= 0)).all()
    assert content(dataset) == content(load(shutil.copytree(clean / "train", clean.parent / "copy"), test_share=0.4))


@pytest.mark.parametrize(
    ("mess", "cause"),
    [
        (lambda root: (root / "train/ant/back").symlink_to(root), "loop"),
        (lambda root: (root / "train/ant/self").symlink_to(root / "train/ant/self"), "loop"),
        (lambda root: (root / "test/ant").rename(root / "test/Ant"), "only in letter case"),
        (lambda root: (root / "train").rename(root / "learn"), "needs one train folder"),
        (lambda root: (root / "test").rename(root / "exam"), "no test or val folder"),
        (lambda root: [shutil.rmtree(root / split) for split in ("train", "test")], "0 classes"),
    ],
)
def test_ambiguous_folders_name_the_cause(clean, mess, cause):
    mess(clean)
    with pytest.raises(UserError, match=cause):
        load(clean)


def test_an_unreadable_image_is_named_before_training_or_skipped(cli, tmp_path):
    lab = toy.Lab(tmp_path)
    expected = content(load(lab.data / "train"))
    (cut := lab.data / "train/class0/cut.png").write_bytes((lab.data / "train/class0/train0.png").read_bytes()[:200])
    (lab.data / "train/class1/gone.png").symlink_to("nowhere")
    code, _, err = cli(*lab.command("fed-ncm", tmp_path / "results"))
    assert code == 2 and str(cut) in err and "gone.png" in err and "data.skip_unreadable=true" in err
    assert content(load(lab.data / "train", skip_unreadable=True)) == expected


def test_a_class_with_no_test_image_is_named(clean):
    shutil.rmtree(clean / "test/zebra")
    with pytest.raises(UserError, match="'zebra' has 5 training and 0 test"):
        build_scenario(load(clean), plan_run("fed-ncm", "demo", "folder").settings)


@pytest.mark.parametrize("entry", ["../escaped.png", "/escaped.png", "a\\..\\..\\escaped.png", "link"])
@pytest.mark.parametrize("suffix", [".tar", ".zip"])
def test_an_archive_entry_may_not_leave_its_folder(tmp_path, entry, suffix):
    path = tmp_path / f"data{suffix}"
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(entry.replace("link", "a/../../b"), "")
    else:
        member = tarfile.TarInfo(entry)
        if entry == "link":
            member.type, member.linkname = tarfile.SYMTYPE, "../outside"
        with tarfile.open(path, "w") as archive:
            archive.addfile(member)
    with pytest.raises(UserError, match=r"leave its folder|outside the destination"):
        load(path)


def manifest_text(root):
    rows = [f"{path.relative_to(root)},{path.parent.name},{path.parts[-3]}" for path in sorted(root.glob("*/*/*.png"))]
    return "\n".join(["path,label,split", *rows]) + "\n"


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", ";").replace("/", "\\").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ("My images, 2024\n\n" + text.replace("\n", "\n,,\n\n")).encode(),
        lambda text: text.replace("path,label,split", "File Name, Class, Set").replace("train", "TRAIN").encode(),
        lambda text: "\n".join(text.splitlines()[:1] + text.splitlines()[:0:-1]).encode(),
    ],
)
def test_manifests_equal_the_folders(clean, saved):
    expected = content(load(clean))
    (clean / "manifest.csv").write_bytes(saved(manifest_text(clean)))
    assert content(load(clean / "manifest.csv")) == content(load(clean)) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("gone.png,ant,train", "line 23: there is no file gone.png"),
        ("test/ant/test0.png,ant,train", "stands earlier"),
        ("test/ant/test0.png,ant\0,test", "control character"),
        ("test/ant/test0.png,,test", "the label is empty"),
        ("test/ant/test0.png,ant,later", "the split is 'later'"),
        ("test/ant/test0.png,ant,test,x", "more cells than headings"),
    ],
)
def test_mistakes_in_a_manifest(clean, row, cause):
    (clean / "list.csv").write_text(manifest_text(clean) + row, "utf-8")
    with pytest.raises(UserError, match=cause):
        load(clean / "list.csv")


@pytest.mark.parametrize("absolute", [False, True])
def test_a_manifest_finds_files_however_accents_are_spelt(clean, absolute):
    text = manifest_text(clean).replace("\nt", f"\n{clean}/t" if absolute else "\nt")
    (clean / "list.csv").write_text(unicodedata.normalize("NFD", text), "utf-8")
    assert content(load(clean / "list.csv")) == content(load(clean))


def test_a_manifests_sites_are_the_clients_and_the_split_is_chosen_aloud(lab, cli, tmp_path):
    rows = [
        f"{path},{path.parent.name},{path.parts[-3]},site {int(path.stem[-1]) % 3}"
        for path in lab.data.glob("*/*/*.png")
    ]
    (manifest := tmp_path / "sites.csv").write_text("\n".join(["path,label,split,client", *rows]))
    code, _, err = cli(
        "run",
        "--method",
        "fed-ncm",
        "--profile",
        "demo",
        "--dataset",
        "folder",
        "--data",
        manifest,
        "--results",
        tmp_path,
        *toy.flags(toy.NETWORKS),
    )
    record = read_record(next(tmp_path.glob("fed-ncm*")))
    assert code == 0 and "5 base classes, then few-shot tasks of 2, 1 classes" in err
    assert record.clients == 3 and [record.holdings[site][0] for site in range(3)] == [3, 3, 2]
    assert sum(held.get(7, 0) for held in record.holdings.values()) == 5


def test_data_check(clean, cli, tmp_path):
    litter(clean)
    shutil.copy(clean / "train/ant/train1.png", clean / "test/ant/copy.png")
    (clean / "train/zebra/train0.png").unlink()
    code, out, _ = cli("data", "check", clean, "--out", tmp_path)
    assert code == 0 and "3 classes, 14 training and 6 test images" in out and "notes.txt (not an image)" in out
    assert f"train1.png = {clean}/test/ant/copy.png" in out and "shots and a test: 1\n  zebra" in out
    assert Image.open(tmp_path / "contact-sheet.png").width > 600


def tar_bytes(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(http.body)))
            self.end_headers()
            self.wfile.write(http.body[: http.cut])

    http = HTTPServer(("127.0.0.1", 0), Handler)
    http.requests, http.cut = 0, None

    def serve(module, body, monkeypatch):
        http.body = body
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            module,
            "ARCHIVE",
            Archive(module.ARCHIVE.name, f"http://127.0.0.1:{http.server_port}/", hashlib.md5(body).hexdigest()),
        )

    http.serve = serve
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    yield http
    http.shutdown()
    http.server_close()


@pytest.fixture
def official_cifar(server, monkeypatch):
    """Two classes in the official format, where each image's red, green and blue planes are its row, 1 and 2."""
    planes = np.stack([np.repeat([row, 1, 2], 1024) for row in range(6)]).astype(np.uint8)
    part = pickle.dumps({"data": planes, "fine_labels": [0, 1] * 3})
    members = {"train": part, "test": part, "meta": pickle.dumps({"fine_label_names": ["apple", "bed"]})}
    monkeypatch.setattr(cifar100, "MEMBER_MD5", {name: hashlib.md5(data).hexdigest() for name, data in members.items()})
    server.serve(cifar100, tar_bytes({f"cifar-100-python/{name}": data for name, data in members.items()}), monkeypatch)
    return server


def test_cifar_downloads_once_with_a_progress_bar(official_cifar, tmp_path, capsys):
    dataset = load(tmp_path, "cifar100")
    assert "100%" in capsys.readouterr().err
    assert dataset.class_names == ["apple", "bed"] and dataset.train.images.read(np.array([4]))[0, 9, 9].tolist() == [
        4,
        1,
        2,
    ]
    assert content(load(tmp_path, "cifar100")) == content(dataset) and official_cifar.requests == 1


@pytest.mark.parametrize("fault", ["cut", "changed"])
def test_a_bad_download_leaves_nothing(official_cifar, tmp_path, fault):
    official_cifar.cut, official_cifar.body = (99, official_cifar.body) if fault == "cut" else (None, b"other")
    with pytest.raises(UserError, match=r"download of .* failed"):
        load(tmp_path, "cifar100")
    assert [path.suffix for path in tmp_path.iterdir()] in ([], [".lock"])


def test_only_the_official_bytes_are_unpickled(official_cifar, tmp_path, monkeypatch):
    with tarfile.open(fileobj=io.BytesIO(official_cifar.body)) as official:
        official.extractall(tmp_path, filter="data")
    assert load(tmp_path, "cifar100").class_names == ["apple", "bed"]
    monkeypatch.setattr(pickle, "loads", None)
    (tmp_path / "cifar-100-python/meta").write_bytes(pickle.dumps({}))
    (archive := tmp_path / "other.tar.gz").write_bytes(official_cifar.body[:-1])
    for path in (tmp_path, archive):
        with pytest.raises(UserError, match="fails its checksum"):
            load(path, "cifar100")


def test_index_lists_fix_the_images_and_name_those_missing(official_cifar, tmp_path):
    (lists := tmp_path / "lists" / "cifar100").mkdir(parents=True)
    (lists / "session_1.txt").write_text("0\n4\n")
    (lists / "session_2.txt").write_text("5\r\n1\r\n")
    changes = {"split.base_classes": 1, "shots": 1, "federation.few_shot_images": "shared"}
    settings = plan_run("fed-ncm", "laptop", None, changes).settings
    scenario = build_scenario(load(tmp_path, "cifar100", index_lists=str(lists.parent)), settings)
    assert [sorted(rows) for rows in scenario.train_rows] == [[0, 4], [5]]
    (lists / "session_3.txt").write_text("77\n")
    with pytest.raises(UserError, match=r"session_3\.txt names 77"):
        load(tmp_path, "cifar100", index_lists=str(lists))


def test_a_partial_copy_is_refused_or_labelled(official_cifar, lab, cli, tmp_path):
    common = ["--profile", "laptop", "--data", lab.data, "--results", tmp_path, *toy.flags(toy.NETWORKS)]
    code, _, err = cli("run", "--method", "fed-ncm", *common)
    assert code == 2 and "8 of 100 classes" in err and "'class0' has 8" in err
    assert cli("run", "--method", "fed-ncm", *common, "--set", "data.allow_partial=true")[0] == 0
    assert "CIFAR-100 (partial)" in cli("report", "table1", *common, "--out", tmp_path / "out")[1]
    assert all("(partial)" in path.read_text() for path in (tmp_path / "out").glob("*.csv"))


def test_cub_from_its_archive(server, clean, tmp_path, monkeypatch):
    paths = sorted(clean.glob("*/*/*.png"))
    folders = {name: f"{3 - at:03}.{name}" for at, name in enumerate(NAMES)}
    listed = [f"{folders[path.parent.name]}/{path.name}" for path in paths]
    columns = {
        "classes": sorted(folders.values()),
        "images": listed,
        "image_class_labels": [int(name[:3]) for name in listed],
        "train_test_split": [int("train" in name) for name in listed],
    }
    members = {
        f"{name}.txt": "\n".join(f"{at} {value}" for at, value in enumerate(values, 1)).encode()
        for name, values in columns.items()
    }
    members |= {f"images/{name}": path.read_bytes() for name, path in zip(listed, paths, strict=True)}
    server.serve(cub200, tar_bytes({f"CUB_200_2011/{name}": data for name, data in members.items()}), monkeypatch)
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="3 of 200 classes"):
        load(empty, "cub200")
    assert content(load(empty, "cub200", allow_partial=True)) == content(load(clean))[::-1] and server.requests == 1


def test_miniimagenet_is_the_same_from_each_layout(tmp_path):
    ids, random = miniimagenet.WORDNET_IDS[:2], np.random.default_rng(0)
    community, tables = tmp_path / "a" / "miniImageNet", {"train": ["filename,label"], "test": ["filename,label"]}
    for label in ids:
        for place, number in enumerate((3, 20, 100), 1):  # in numerical order, which is not alphabetical
            name, split = f"{label}{place:08}.jpg", "test" if place == 2 else "train"
            tables[split].append(f"{name},{label}")
            image = toy.picture((99, 99, 99), random)
            for path in (
                community / "images" / name,
                tmp_path / "b" / split / label / name,
                tmp_path / "c" / "train" / label / f"{label}_{number}.JPEG",
            ):
                path.parent.mkdir(parents=True, exist_ok=True)
                image.save(path)
    (tmp_path / "c" / "train" / "n00000001").mkdir()
    (split := community / "split").mkdir()
    for name, rows in tables.items():
        (split / f"{name}.csv").write_text("\n".join(rows))
    (split / "session_1.txt").write_text(f"MINI-ImageNet/train/{ids[0]}/{ids[0]}00000003.jpg")
    loaded = [load(tmp_path / name, "miniimagenet", allow_partial=True, index_lists=str(split)) for name in "abc"]
    assert loaded[0].class_names == ["house finch", "robin"] and miniimagenet.SEEN_NOTE in loaded[0].notes
    assert len({dataset.train.images.read(dataset.listed).tobytes() for dataset in loaded}) == 1
    assert content(loaded[0]) == content(loaded[1])
    assert [parts[1] for _, parts in content(loaded[2])] == [parts[1] for _, parts in content(loaded[0])]
    assert miniimagenet.OWN_DRAW_NOTE in load(tmp_path / "c", "miniimagenet", allow_partial=True).notes


def test_the_digits_split_is_disjoint():
    digits = load_dataset("digits", None)
    assert (len(digits.train.labels), len(digits.test.labels)) == (1343, 454) and not digits.mirror
    assert not {image.tobytes() for image in digits.train.images.pixels} & {
        image.tobytes() for image in digits.test.images.pixels
    }
