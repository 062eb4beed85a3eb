"""Hugging Face's parquet layout, written by `datasets` itself."""

import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from samestep.recipes.images.data import DataError, load

datasets = pytest.importorskip("datasets")
parquet = pytest.importorskip("pyarrow.parquet")

PIXELS = np.random.RandomState(2).randint(0, 256, (15, 32, 32, 3), np.uint8)
LABELS = [2, 0, 1] * 5
CLASSES = ("truck", "avión", "cat", "never seen")
TRAIN, TEST = "train-00000-of-00001.parquet", "test-00000-of-00001.parquet"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 23940850\n"


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))


def write(path, rows, **changes):
    """Write rows as CIFAR-10 has them. A change is a column's (feature, values), or None."""
    columns = {
        "img": (datasets.Image(), [Image.fromarray(PIXELS[row]) for row in rows]),
        "label": (datasets.ClassLabel(names=list(CLASSES)), [LABELS[row] for row in rows]),
    }
    columns = {name: column for name, column in (columns | changes).items() if column}
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    values = {name: values for name, (_, values) in columns.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(values, features).to_parquet(path, batch_size=5)


@pytest.fixture
def repository(tmp_path):
    write(tmp_path / "cifar10/plain_text" / TRAIN, range(12))
    write(tmp_path / "cifar10/plain_text" / TEST, range(12, 15))
    (tmp_path / "cifar10/README.md").write_text("# CIFAR-10")
    (tmp_path / "cifar10/.gitattributes").write_text("*.parquet filter=lfs")
    return tmp_path / "cifar10"


def assert_is_cifar(source):
    data = load(str(source))
    assert (data.name, data.classes) == ("cifar10", CLASSES)
    assert np.array_equal(data.train.images.permute(0, 2, 3, 1), PIXELS[:12])
    assert np.array_equal(data.test.images.permute(0, 2, 3, 1), PIXELS[12:])
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == (LABELS[:12], LABELS[12:])


def test_the_repository_its_subfolder_and_its_archives(repository):
    assert_is_cifar(repository)
    assert_is_cifar(repository / "plain_text")
    for kind in ("zip", "tar", "gztar"):
        assert_is_cifar(shutil.make_archive(repository, kind, repository))


def test_a_snapshot_in_the_hub_cache(repository, tmp_path):
    root = tmp_path / "hub/datasets--uoft-cs--cifar10"
    snapshot = root / "snapshots/0b27149"
    (snapshot / "plain_text").mkdir(parents=True)
    (root / "blobs").mkdir()
    for name, blob in ((TRAIN, "8428b5"), (TEST, "841389")):
        (repository / "plain_text" / name).rename(root / "blobs" / blob)
        (snapshot / "plain_text" / name).symlink_to(f"../../../blobs/{blob}")
    for source in (root, snapshot, snapshot / "plain_text"):
        assert_is_cifar(source)
    (root / "blobs/841389").unlink()
    with pytest.raises(DataError, match=f"{TEST} can't be read"):
        load(str(snapshot))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("data/train-{:05}-of-00003.parquet", "data/validation-00000-of-00001-9f2c.parquet"),
        ("train/{:04}.parquet", "test/0000.parquet"),
        ("cifar_train_{}.parquet", "cifar_test.parquet"),
    ],
)
def test_shards_are_joined_by_number(tmp_path, train, test):
    for number, rows in ((1, range(7)), (2, range(7, 8)), (10, range(8, 12))):
        write(tmp_path / "cifar10" / train.format(number), rows)
    write(tmp_path / "cifar10" / test, range(12, 15))
    assert_is_cifar(tmp_path / "cifar10")


def test_cifar_100_uses_its_fine_labels(tmp_path):
    coarse = (datasets.ClassLabel(names=["all"]), [0, 0])
    fine = (datasets.ClassLabel(names=["a", "b", "c"]), [2, 1])
    for name in (TRAIN, TEST):
        write(tmp_path / "set" / name, range(2), label=None, coarse_label=coarse, fine_label=fine)
    data = load(str(tmp_path / "set"))
    assert (data.classes, data.test.labels.tolist()) == (("a", "b", "c"), [2, 1])


def test_grey_images_without_class_names(tmp_path):
    image = (datasets.Image(), [Image.fromarray(pixels[..., 0]) for pixels in PIXELS[:2]])
    for path in (tmp_path / "mnist" / TRAIN, tmp_path / "mnist" / TEST):
        write(path, range(2), img=None, image=image)
        parquet.write_table(parquet.read_table(path).replace_schema_metadata(), path)
    data = load(str(tmp_path / "mnist"))
    assert data.classes == ("0", "1", "2")
    assert np.array_equal(data.test.images, PIXELS[:2, None, :, :, 0])


def overwrite_a_page(path):
    at = parquet.read_metadata(path).row_group(0).column(0).data_page_offset
    data = path.read_bytes()
    path.write_bytes(data[:at] + b"\xff" * 20 + data[at + 20 :])


def one_row(**changes):
    return lambda path: write(path, [0], **changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.write_text(POINTER), " is a Git LFS pointer"),
        (lambda path: path.write_bytes(b""), " is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), " is truncated"),
        (overwrite_a_page, " is truncated"),
        (one_row(img=(datasets.Image(), [{"bytes": b"?"}])), ", row 0, is a corrupt image"),
        (one_row(img=(datasets.Image(), ["gone.png"])), ", row 0, holds no image"),
        (one_row(img=(datasets.Value("string"), ["a"])), " has the columns img, label"),
        (one_row(label=(datasets.ClassLabel(4), [-1])), ", row 0, has the label -1"),
        (one_row(label=(datasets.Value("string"), ["cat"])), ", row 0, has the label 'cat'"),
        (one_row(label=(datasets.Value("int64"), [10**12])), ", row 0, has the label 1000"),
        (one_row(label=(datasets.ClassLabel(4), [1])), " names other classes"),
        (lambda path: parquet.write_table(parquet.read_table(path)[:0], path), " has no rows"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(repository, change, message):
    change(path := repository / "plain_text" / TEST)
    with pytest.raises(DataError, match=f"^{re.escape(f'{path}{message}')}[^\n]*$"):
        load(str(repository))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TRAIN, "train-00001-of-00002.parquet", "00002.parquet is one of 2 shards"),
        (TEST, "other.parquet", f"{TRAIN} has no test-"),
        (TRAIN, "other.parquet", f"{TEST} has no train-"),
        (TEST, f"../{TEST}", "more than one set"),
    ],
)
def test_a_missing_file(repository, old, new, message):
    (repository / "plain_text" / old).rename(repository / "plain_text" / new)
    with pytest.raises(DataError, match=message):
        load(str(repository))


def test_one_file_is_not_a_set(repository):
    with pytest.raises(DataError, match=f"{TRAIN} is one parquet file. Give --data the folder"):
        load(str(repository / "plain_text" / TRAIN))


def test_without_pyarrow_the_message_names_the_extra(repository, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match=re.escape("pip install '.[parquet]'")):
        load(str(repository))
