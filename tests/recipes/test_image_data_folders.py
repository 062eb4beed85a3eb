"""Folders of images as people have them, on disk and inside archives."""

import gzip
import io
import os
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from samestep.recipes.images.data import DataError, limits, load

CIFAR_JPEG = Path(__file__).resolve().parents[3] / "shared/data/cifar10-jpeg.tar.xz"
PLAIN = {
    "train/dog/b.png": 40,
    "train/cat/2.png": 20,
    "train/dog/a.png": 30,
    "train/cat/10.png": 10,
    "test/dog/x.png": 60,
    "test/cat/x.png": 50,
}


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def write(tmp_path):
    """Write a set. A number is a 6×4 image of that grey, and None is an empty folder."""

    def write(entries):
        for name, content in entries.items():
            path = tmp_path / "pets" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.mkdir()
            elif isinstance(content, bytes):
                path.write_bytes(content)
            else:
                (Image.new("L", (6, 4), content) if type(content) is int else content).save(path)
        return str(tmp_path / "pets")

    return write


def pack(folder, kind):
    return folder if kind == "folder" else shutil.make_archive(folder, kind, folder)


def encode(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def greys(split):
    return list(zip(split.images[:, 0, 0, 0].tolist(), split.labels.tolist(), strict=True))


def assert_is_plain(data):
    assert (data.name, data.classes) == ("pets", ("cat", "dog"))
    assert data.train.images.shape == (4, 1, 4, 6)
    assert greys(data.train) == [(10, 0), (20, 0), (30, 1), (40, 1)]
    assert greys(data.test) == [(50, 0), (60, 1)]


@pytest.mark.parametrize("kind", ["folder", "tar", "gztar", "bztar", "xztar", "zip"])
def test_order_is_by_name_and_clutter_is_ignored(write, kind):
    clutter = (".DS_Store", "train/cat/._2.png", "train/dog/Thumbs.db", "__MACOSX/train/a/b.png")
    extras = dict.fromkeys((*clutter, "train/cat/notes.txt", "preview.png"), b"not an image")
    assert_is_plain(load(pack(write(PLAIN | extras), kind)))


def test_the_order_inside_a_tar_does_not_matter(write):
    folder = write(PLAIN)
    with tarfile.open(f"{folder}.tgz", "w:gz") as tar:
        for name in PLAIN:
            tar.add(f"{folder}/{name}", name)
    assert_is_plain(load(f"{folder}.tgz"))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "val"),
        ("train", "validation"),
        ("Train", "Valid"),
        ("a/b/train", "a/b/test"),
        ("train/train", "test/x"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set", "test_set"),
        ("TrainSet", "ValSet"),
    ],
)
def test_other_split_names_and_depths(write, train, test):
    folders = {"train": train, "test": test}
    moved = {re.sub(r"^\w+", lambda m: folders[m[0]], name): grey for name, grey in PLAIN.items()}
    assert_is_plain(load(write(moved)))


@pytest.mark.parametrize(
    ("prefix", "second"), [("", "dog"), ("train/", "dog"), ("x/", "train"), ("", "x_train")]
)
def test_without_a_test_folder_every_fifth_is_held_out(write, capsys, prefix, second):
    entries = {f"{prefix}cat/{n}.png": n for n in range(10)}
    data = load(write(entries | {f"{prefix}{second}/{n}.png": 100 + n for n in range(5)}))
    assert data.classes == ("cat", second)
    assert greys(data.test) == [(4, 0), (9, 0), (104, 1)]
    assert [grey for grey, _ in greys(data.train)] == [0, 1, 2, 3, 5, 6, 7, 8, 100, 101, 102, 103]
    assert "every 5th image" in capsys.readouterr().err


def test_a_class_missing_from_the_test_split_keeps_the_labels(write, capsys):
    data = load(write(PLAIN | {"train/ant/1.png": 5}))
    assert greys(data.test) == [(50, 1), (60, 2)]
    assert "no images of: ant" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_spaces_and_accents(write, kind):
    entries = {"train/cafe\u0301 noir/a b.PNG": 1, "train/thé/é.png": 2, "val/café noir/c.png": 3}
    data = load(pack(write(entries), kind))
    assert (data.classes, greys(data.test)) == (("café noir", "thé"), [(3, 0)])


def test_modes_and_formats_mix(write):
    def solid(mode, colour):
        return Image.new(mode, (6, 4), colour)

    palette = solid("P", 1)
    palette.putpalette([0, 0, 0, 9, 8, 7])
    cases = {
        "a.png": (77, [77, 77, 77]),
        "b.png": (palette, [9, 8, 7]),
        "c.png": (encode(palette, "PNG", transparency=1), [255, 255, 255]),
        "d.png": (solid("RGBA", (255, 0, 0, 51)), [255, 204, 204]),
        "e.png": (Image.fromarray(np.full((4, 6), 100 * 257, np.uint16)), [100, 100, 100]),
        "f.WEBP": (encode(solid("RGB", (1, 2, 3)), "WEBP", lossless=True), [1, 2, 3]),
        "g.JPG": (solid("RGB", (128, 128, 128)), [128, 128, 128]),
        "h.jpg": (solid("CMYK", (0, 255, 255, 0)), [255, 0, 0]),
        "i.jfif": (solid("RGB", (64, 64, 64)), [64, 64, 64]),
        "j.jpeg": (encode(solid("RGB", (4, 5, 6)), "PNG"), [4, 5, 6]),
        "k.png": (solid("LA", (0, 51)), [204, 204, 204]),
        "l.png": (solid("1", 1), [255, 255, 255]),
        "m.tif": (Image.fromarray(np.full((4, 6), 0x3C01, ">u2")), [60, 60, 60]),
        "n.gif": (palette, [9, 8, 7]),
    }
    data = load(write(PLAIN | {f"train/ant/{name}": case[0] for name, case in cases.items()}))
    assert data.train.images[: len(cases), :, 2, 3].tolist() == [case[1] for case in cases.values()]
    assert data.test.images.shape == (2, 3, 4, 6)


def test_one_colour_image_among_grey_ones_keeps_its_colour(write):
    data = load(write(PLAIN | {"test/dog/z.png": Image.new("RGB", (6, 4), (1, 2, 3))}))
    assert data.test.images[:, :, 0, 0].tolist() == [[50] * 3, [60] * 3, [1, 2, 3]]


def test_16_bit_grey_has_one_channel(write):
    deep = Image.fromarray(np.full((4, 6), 10 * 257, np.uint16))
    assert_is_plain(load(write(PLAIN | {"train/cat/10.png": deep})))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_rotation(write, kind):
    # Flat squares of 8×8 survive JPEG exactly.
    upright = np.arange(0, 240, 40, dtype=np.uint8).reshape(2, 3).repeat(8, 0).repeat(8, 1)
    exif = Image.Exif()
    exif[0x0112] = 6
    exact = {"WEBP": {"lossless": True}, "JPEG": {"quality": 100}}.get(kind, {})
    stored = encode(Image.fromarray(np.rot90(upright)), kind, exif=exif, **exact)
    data = load(write(dict.fromkeys(PLAIN, stored)))
    assert np.array_equal(data.train.images[0, 0], upright)


def test_an_odd_size_is_cropped_to_the_commonest(write, capsys):
    wide = np.zeros((8, 40), np.uint8)
    wide[:, 8:32] = 200
    data = load(write(PLAIN | {"train/cat/0.png": Image.fromarray(wide)}))
    assert data.train.images[0].tolist() == [[[200] * 6] * 4]
    assert "1 of 7 images to 6×4" in capsys.readouterr().err


def test_large_images_are_scaled_down(write):
    data = load(write(dict.fromkeys(PLAIN, Image.new("L", (512, 128)))))
    assert data.train.images.shape == (4, 1, 64, 256)


def test_links_are_followed_but_not_in_circles(write, tmp_path):
    folder = Path(write(PLAIN))
    (folder / "train/dog").rename(tmp_path / "dogs")
    (folder / "train/dog").symlink_to(tmp_path / "dogs")
    (folder / "train/cat/up").symlink_to(folder)
    assert_is_plain(load(str(folder)))


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_a_sparse_file_in_a_tar(write, suffix):
    folder = write(PLAIN)
    # Only its header and its last 4 pixels are stored; the black ones between are a hole.
    head = b"P5 6 4 255 "
    member = tarfile.TarInfo("train/cat/3.pgm")
    member.size = len(head) + 4
    member.pax_headers = {
        "GNU.sparse.map": f"0,{len(head)},{len(head) + 20},4",
        "GNU.sparse.size": str(len(head) + 24),
    }
    with tarfile.open(folder + suffix, "w" if suffix == ".tar" else "w:gz") as tar:
        tar.add(folder, "")
        tar.addfile(member, io.BytesIO(head + b"\7" * 4))
    assert load(folder + suffix).train.images[2].flatten().tolist() == [0] * 20 + [7] * 4


def test_links_in_a_tar_stay_inside_it(write, tmp_path):
    folder = write(PLAIN)
    os.link(f"{folder}/train/cat/2.png", f"{folder}/train/cat/3.png")
    os.symlink("../dog/a.png", f"{folder}/train/cat/4.png")
    assert greys(load(pack(folder, "tar")).train)[:4] == [(10, 0), (20, 0), (20, 0), (30, 0)]
    Image.new("L", (6, 4)).save(tmp_path / "outside.png")
    os.symlink(tmp_path / "outside.png", f"{folder}/train/cat/5.png")
    with pytest.raises(DataError, match=r"5\.png is a link"):
        load(pack(folder, "gztar"))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
NOISE = encode(Image.effect_noise((64, 64), 50), "JPEG")


@pytest.mark.parametrize("kind", ["folder", "gztar", "zip"])
@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (PLAIN | {"train/emu": None}, "train/emu is an empty class"),
        (PLAIN | {"train/emu/.DS_Store": b""}, "train/emu is an empty class"),
        (PLAIN | {"test/cat/y.png": b""}, "test/cat/y.png is a corrupt image"),
        (PLAIN | {"train/cat/y.jpg": NOISE[:-500]}, "train/cat/y.jpg is a corrupt image"),
        (PLAIN | {"test/cat/y.png": POINTER}, "test/cat/y.png is a Git LFS pointer"),
        (PLAIN | {"test/emu/1.png": 1}, "test/emu is a class that the train folder lacks"),
        (PLAIN | {"test/1.png": 1}, "test/1.png is in no class folder"),
        (PLAIN | {"train/cat/y.pgm": b"P5 9000 9000 255 "}, "y.pgm has more than 64,000,000"),
        ({"train/cat/1.png": 1, "test/cat/1.png": 1}, "fewer than two class folders"),
        ({"cat/1.png": 1, "dog/1.png": 1}, "no test folder"),
        ({f"my{name}": grey for name, grey in PLAIN.items()}, "too deep"),
        ({"a/train/cat/1.png": 1, "b/train/cat/1.png": 1}, "more than one set"),
        ({"notes.txt": b""}, "is not a set of images (it holds notes.txt)"),
    ],
)
def test_a_bad_set_gets_one_line_that_names_the_file(write, entries, message, kind):
    source = pack(write(entries), kind)
    with pytest.raises(DataError, match=re.escape(message)) as caught:
        load(source)
    assert str(caught.value).startswith(source) and "\n" not in str(caught.value)


@pytest.mark.parametrize("source", ["cifar-10", ""])
def test_a_missing_path(source):
    with pytest.raises(DataError, match=f"{source}.* does not exist.*cifar10, cifar100"):
        load(source)


@pytest.mark.parametrize("kind", ["gztar", "bztar", "xztar", "zip"])
@pytest.mark.parametrize("kept", [0, 10, -200, -2])
def test_a_truncated_archive(write, kind, kept):
    path = Path(pack(write(PLAIN | {"train/cat/n.jpg": NOISE}), kind))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=rf"{path.name} is truncated[^\n]*$"):
        load(str(path))


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_tar_that_loses_its_last_header_is_not_taken_for_whole(write, is_cut):
    path = Path(pack(write(PLAIN), "tar"))
    with tarfile.open(path) as tar:
        at = tar.getmembers()[-1].offset
    data = path.read_bytes()
    path.write_bytes(data[:at] if is_cut else data[:at] + b"?" * 512 + data[at + 512 :])
    with pytest.raises(DataError, match=r"pets\.tar is truncated"):
        load(str(path))


def test_an_archive_that_is_a_git_lfs_pointer(tmp_path):
    (tmp_path / "pets.zip").write_bytes(POINTER)
    with pytest.raises(DataError, match=r"pets\.zip is a Git LFS pointer"):
        load(str(tmp_path / "pets.zip"))


def pack_with(folder, kind, name):
    """An archive of the folder, and of an empty file with this name."""
    if kind == "zip":
        with zipfile.ZipFile(pack(folder, kind), "a") as archive:
            archive.writestr(name, b"")
    else:
        with tarfile.open(f"{folder}.{kind}", {"tar": "w", "tgz": "w:gz"}[kind]) as tar:
            tar.add(folder, "")
            tar.addfile(tarfile.TarInfo(name))
    return f"{folder}.{kind}"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("zip", "../escaped.png"),
        ("zip", "..\\escaped.png"),
        ("tar", "../escaped.png"),
        ("tgz", "train/../../escaped.png"),
    ],
)
def test_a_name_that_leaves_the_archive_is_refused(write, tmp_path, kind, name):
    with pytest.raises(DataError, match="points outside"):
        load(pack_with(write(PLAIN), kind, name))
    assert not list(tmp_path.rglob("escaped.png"))


@pytest.mark.parametrize("kind", ["zip", "tar", "tgz"])
def test_an_absolute_name_in_an_archive_is_not_written_to(write, tmp_path, kind):
    (tmp_path / "notes.txt").write_text("mine")
    assert_is_plain(load(pack_with(write(PLAIN), kind, str(tmp_path / "notes.txt"))))
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        (tarfile.REGTYPE, 2**40, "needs at least 1,099,511,627,776 bytes"),
        (tarfile.REGTYPE, 2**30 + 1, "the limit for an archive of its size is 1,073,741,824"),
        (tarfile.GNUTYPE_LONGNAME, 2**21, "a header of 2,097,152 bytes"),
    ],
)
def test_a_declared_size_past_the_limit_is_refused_unread(tmp_path, compress, kind, size, message):
    member = tarfile.TarInfo("train/cat/1.png")
    member.type, member.size = kind, size
    (tmp_path / "huge.tar").write_bytes(compress(member.tobuf()))
    with pytest.raises(DataError, match=rf"huge\.tar .*{message}"):
        load(str(tmp_path / "huge.tar"))


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_an_archive_may_grow_a_hundredfold(write, monkeypatch, kind):
    monkeypatch.setattr(limits, "ANY_GROWTH_BYTES", 0)
    assert_is_plain(load(pack(write(PLAIN), kind)))
    with pytest.raises(DataError, match="the limit for an archive of its size"):
        load(pack(write({"zeros": bytes(2**20)}), kind))


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_SET_BYTES", 300), ("MAX_FILE_BYTES", 50), ("MAX_FILES", 5)]
)
def test_limits(write, monkeypatch, kind, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(DataError, match=r"pets.* the limit"):
        load(pack(write(PLAIN), kind))


@pytest.mark.skipif(not CIFAR_JPEG.exists(), reason="needs ../shared/data/cifar10-jpeg.tar.xz")
@pytest.mark.skipif(not os.environ.get("SAMESTEP_SLOW_TESTS"), reason="set SAMESTEP_SLOW_TESTS=1")
def test_real_cifar_jpegs():
    data = load(str(CIFAR_JPEG))
    assert data.train.images.shape == (50000, 3, 32, 32)
    assert data.test.labels.tolist() == [label for label in range(10) for _ in range(1000)]
    with tarfile.open(CIFAR_JPEG) as tar:
        member = next(m for m in tar if m.name.endswith("/test/cat/0007.jpg"))
        expected = np.asarray(Image.open(tar.extractfile(member)))
    assert np.array_equal(data.test.images[3007].permute(1, 2, 0), expected)


@pytest.mark.parametrize("unlabelled", ["test/1.png", "test/images/1.png"])
def test_an_unlabelled_test_folder_doesnt_hide_val(write, capsys, unlabelled):
    entries = {name.replace("test/", "val/"): grey for name, grey in PLAIN.items()}
    assert_is_plain(load(write(entries | {unlabelled: 1})))
    assert "test has no classes: testing on" in capsys.readouterr().err


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_files_keep_the_range_that_the_set_uses(write, capsys, bits):
    def deep(grey):
        return Image.fromarray(np.full((4, 6), 4 * grey << bits - 8, np.uint16))

    data = load(write({name: deep(grey) for name, grey in PLAIN.items()}))
    assert [grey for grey, _ in greys(data.train)] == [40, 80, 120, 160]
    assert (f"use {bits} bits" in capsys.readouterr().err) == (bits < 16)


def test_all_corrupt_images_are_listed_and_no_name_steers_the_terminal(write, capsys):
    bad = {"train/cat/y.jpg": NOISE[:-500], "test/dog/\x1b[2J.png": b"", "test/cat/z.png": b"?"}
    with pytest.raises(DataError, match="3 images can't be used") as caught:
        load(write(PLAIN | bad | {"train/cat/\x1b[2J.txt": b""}))
    assert all(name.replace("\x1b", "\\x1b") in str(caught.value) for name in bad)
    assert "cat/\\x1b[2J.txt" in capsys.readouterr().err
