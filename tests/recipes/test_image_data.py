"""The digits, CIFAR and IDX files, downloads and the cache."""

import gzip
import hashlib
import http.server
import os
import pickle
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import torch

from samestep.recipes.images.data import DataError, cache, load, named

FASHION = Path("/usr/share/datasets/fashion-mnist")
PIXELS = np.random.RandomState(1).randint(0, 256, (12, 3, 32, 32), np.uint8)
GREY = PIXELS[:, :1, :5, :7]


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    # Only the `server` fixture makes a name downloadable, so no test can reach a real host.
    monkeypatch.setenv("SAMESTEP_DATA_MIRROR", (tmp_path / "no-mirror").as_uri())
    return tmp_path / "cache"


def write_idx(folder, suffix=""):
    folder.mkdir(parents=True)
    arrays = {
        "train-images-idx3": GREY[:9, 0],
        "train-labels-idx1": np.arange(9, dtype=np.uint8) % 4,
        "t10k-images-idx3": GREY[9:, 0],
        "t10k-labels-idx1": np.array([3, 0, 2], np.uint8),
    }
    for stem, array in arrays.items():
        data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        (folder / f"{stem}-ubyte{suffix}").write_bytes(gzip.compress(data) if suffix else data)
    return folder


def assert_is_idx(data):
    assert data.classes == ("0", "1", "2", "3")
    assert np.array_equal(data.train.images, GREY[:9])
    assert np.array_equal(data.test.images, GREY[9:])
    assert data.train.labels.tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert data.test.labels.tolist() == [3, 0, 2]
    for split in (data.train, data.test):
        assert (split.images.dtype, split.labels.dtype) == (torch.uint8, torch.int64)
        assert split.images.is_contiguous()


def python2_pickle(batch):
    """A batch as Python 2 wrote it, with 8-bit strings that Python 3 can't write."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    (_, rows), (key, labels) = batch.items()
    return b"".join([
        b"\x80\x02}(", text(b"data"),
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R",
        b"(K\x01K", bytes([len(rows)]), b"M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R",
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89", text(rows.tobytes()),
        b"tb", text(key.encode()), b"](", *(b"K" + bytes([label]) for label in labels), b"eu.",
    ])  # fmt: skip


def write_cifar(folder, count, form):
    folder.mkdir(parents=True)
    names = [f"kind_{label}" for label in range(count)]
    fine = "fine_" if count == 100 else ""
    batches = {"train": range(10), "test": range(10, 12)}
    if count == 10:
        batches = {f"data_batch_{n + 1}": range(2 * n, 2 * n + 2) for n in range(5)}
        batches["test_batch"] = range(10, 12)
    for name, indices in batches.items():
        rows, labels = PIXELS[indices].reshape(-1, 3072), [7 * i % count for i in indices]
        if form == "binary":
            coarse = b"\x13" if fine else b""
            records = (coarse + bytes([y, *x]) for x, y in zip(rows, labels, strict=True))
            (folder / f"{name}.bin").write_bytes(b"".join(records))
        else:
            batch = {"data": rows, f"{fine}labels": labels}
            data = python2_pickle(batch) if form == "python2" else pickle.dumps(batch, form)
            (folder / name).write_bytes(data)
    if form == "binary":
        meta = "fine_label_names.txt" if fine else "batches.meta.txt"
        (folder / meta).write_text("\n".join(names) + "\n\n")
    else:
        meta = "meta" if fine else "batches.meta"
        (folder / meta).write_bytes(pickle.dumps({f"{fine}label_names": names}))
    return folder


def test_digits_are_a_fixed_split_of_all_the_images():
    from sklearn.datasets import load_digits

    data, digits = load(None), load_digits()
    assert (data.name, data.classes) == ("digits", tuple("0123456789"))
    assert (data.train.images.shape, len(data.test.labels)) == ((1437, 1, 8, 8), 360)
    assert data.train.labels[:8].tolist() == [2, 8, 2, 6, 6, 7, 1, 9]
    assert data.train.images.max() == 255
    ours = [
        (label, (image.flatten() / 255 * 16).round().tolist())
        for split in (data.train, data.test)
        for label, image in zip(split.labels.tolist(), split.images, strict=True)
    ]
    assert sorted(ours) == sorted(zip(digits.target.tolist(), digits.data.tolist(), strict=True))


def test_cached_digits_need_no_sklearn(monkeypatch):
    first = load(None)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert torch.equal(load(None).test.images, first.test.images)


@pytest.mark.parametrize("count", [10, 100])
@pytest.mark.parametrize("form", ["binary", "python2", 2, 4, 5])
def test_cifar_as_a_folder_and_an_archive(tmp_path, count, form):
    folder = write_cifar(tmp_path / "outer" / "cifar", count, form)
    archive = shutil.make_archive(tmp_path / "cifar", "gztar", folder.parent)
    for data in (load(str(folder)), load(archive)):
        assert (data.name, len(data.classes), data.classes[9]) == ("cifar", count, "kind_9")
        assert np.array_equal(data.train.images, PIXELS[:10])
        assert np.array_equal(data.test.images, PIXELS[10:])
        assert data.train.labels.tolist() == [7 * i % count for i in range(10)]
        assert data.test.labels.tolist() == [70 % count, 77 % count]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_names_as_an_editor_saves_them(tmp_path, encoding):
    folder = write_cifar(tmp_path / "cifar", 10, "binary")
    names = ("avión", "sports car", *"cdefghij")
    path = (folder / "batches.meta.txt").rename(folder / "batches.meta.TXT")
    path.write_bytes(" \r\n".join([*names, "", ""]).encode(encoding))
    assert load(str(folder)).classes == names


def test_a_pickle_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write_cifar(tmp_path / "cifar", 10, 4)
    (folder / "test_batch").write_bytes(pickle.dumps({"data": MakesFolder()}))
    with pytest.raises(DataError, match=r"test_batch .*mkdir, which is not allowed"):
        load(str(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["builtins.eval", "numpy.load", "numpy.core.multiarray.scalar"])
@pytest.mark.parametrize("file", ["data_batch_1", "batches.meta"])
def test_a_pickle_may_name_only_what_is_listed(tmp_path, file, name):
    folder = write_cifar(tmp_path / "cifar", 10, 4)
    (folder / file).write_text("c{}\n{}\n.".format(*name.rsplit(".", 1)))
    with pytest.raises(DataError, match=f"{file} .*{name}, which is not allowed"):
        load(str(folder))


@pytest.mark.parametrize(
    ("form", "name", "change", "cause"),
    [
        (4, "data_batch_3", lambda data: data[:-99], "truncated"),
        (4, "data_batch_3", None, "is missing"),
        (4, "test_batch", lambda _: pickle.dumps({"labels": [1]}), "it has no 'data'"),
        (4, "test_batch", lambda _: pickle.dumps({"data": np.array([None])}), "not of integers"),
        ("binary", "test_batch.bin", lambda data: data[:-1], "multiple of 3,073"),
        ("binary", "test_batch.bin", lambda data: b"\x0a" + data[1:], "label outside 0 to 9"),
    ],
)
def test_bad_cifar_file_is_named(tmp_path, form, name, change, cause):
    path = write_cifar(tmp_path / "cifar", 10, form) / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(DataError, match=f"{name} .*{cause}"):
        load(str(path.parent))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    write_idx(tmp_path / "set" / "raw", suffix)
    assert_is_idx(load(str(tmp_path / "set")))
    assert_is_idx(load(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")))


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("", lambda data: data[:-1], "105 bytes"),
        (".gz", lambda data: data[:-12], "truncated"),
        ("", lambda _: b"<html>", "header"),
        ("", lambda data: data[:4] + b"\xff" * 12, "the limit is"),
        ("", lambda data: data + b"0", "105 bytes"),
        ("", lambda data: data[:8] + struct.pack(">2I", 9000, 9000), "64,000,000 pixels"),
        ("", lambda data: data[:4] + struct.pack(">3I", 10**9, 1, 1), "100,000,000 images"),
        ("", None, ""),
    ],
)
def test_bad_idx_file_is_named(tmp_path, suffix, change, cause):
    path = write_idx(tmp_path / "set", suffix) / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(DataError, match=f"{path.name}.*{cause}"):
        load(str(path.parent))


def test_two_sets_in_one_folder_are_refused(tmp_path):
    write_idx(tmp_path / "both" / "a")
    write_idx(tmp_path / "both" / "b")
    with pytest.raises(DataError, match="more than one set"):
        load(str(tmp_path / "both"))


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_real_fashion_mnist():
    data = load(str(FASHION))
    assert data.train.images.shape == (60000, 1, 28, 28)
    assert data.test.labels.bincount().tolist() == [1000] * 10
    assert data.classes[data.train.labels[0]] == "Ankle boot"
    raw = gzip.decompress((FASHION / "t10k-images-idx3-ubyte.gz").read_bytes())
    assert data.test.images.numpy().tobytes() == raw[16:]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local mirror of a tiny `mnist` and `cifar10`, with a fault that a test can switch on."""
    folder = write_idx(tmp_path / "served", ".gz")
    write_cifar(tmp_path / "packed" / "cifar-10-batches-py", 10, "python2")
    shutil.make_archive(folder / "cifar-10-python", "gztar", tmp_path / "packed")
    state = SimpleNamespace(requests=[], fault=None, done=threading.Event())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            data = (folder / self.path.removeprefix("/sets/")).read_bytes()
            self.send_response(404 if state.fault == "absent" else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if state.fault == "stall":
                state.done.wait(10)
            else:
                self.wfile.write({"cut": data[:20], "garbled": data[::-1]}.get(state.fault, data))

        def log_message(self, *_):
            pass

    for name in ("mnist", "cifar10"):
        md5s = {
            file: hashlib.md5((folder / file).read_bytes()).hexdigest()
            for file in named.NAMED[name].md5s
        }
        monkeypatch.setitem(named.NAMED, name, named.Remote("unused:", md5s))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("SAMESTEP_DATA_MIRROR", f"http://127.0.0.1:{httpd.server_port}/sets/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        state.done.set()
        httpd.shutdown()


def test_named_sets_are_downloaded_once(server, cache_dir, capsys):
    assert_is_idx(load("mnist"))
    assert np.array_equal(load("cifar10").train.images, PIXELS[:10])
    out, err = capsys.readouterr()
    assert out == "" and "Downloading cifar-10-python.tar.gz" in err and "\r" not in err
    assert len(server.requests) == 5

    shutil.rmtree(cache_dir / "images")
    (cache_dir / "downloads/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert_is_idx(load("mnist"))
    assert server.requests[5:] == ["/sets/t10k-labels-idx1-ubyte.gz"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("absent", "404"), ("cut", "after 20 of"), ("garbled", "checksum"), ("stall", "timed out")],
)
def test_a_failed_download_leaves_nothing(server, cache_dir, monkeypatch, fault, cause):
    server.fault = fault
    with monkeypatch.context() as patch:
        patch.setattr(named, "STALL_TIMEOUT_S", 0.2 if fault == "stall" else 10)
        with pytest.raises(DataError, match=f"train-images-idx3-ubyte.gz .*{cause}.*MIRROR"):
            load("mnist")
    assert list((cache_dir / "downloads/mnist").iterdir()) == []
    server.fault = None
    assert_is_idx(load("mnist"))


def test_an_unwritable_cache_gives_a_notice(server, cache_dir, capsys):
    cache_dir.write_text("A file in the folder's place stops even root.")
    assert_is_idx(load("mnist"))
    assert "Set SAMESTEP_CACHE" in capsys.readouterr().err


def test_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.cache_folder() == tmp_path / "cache"
    monkeypatch.delenv("SAMESTEP_CACHE")
    assert cache.cache_folder() == tmp_path / "xdg/samestep"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.cache_folder() == tmp_path / ".cache/samestep"


@pytest.mark.filterwarnings("error")
def test_cached_pixels_are_mapped_copy_on_write(tmp_path, cache_dir):
    source = str(write_idx(tmp_path / "set"))
    first = load(source)
    (entry,) = cache_dir.glob("images/*.pixels")
    inode = entry.stat().st_ino
    if sys.platform == "linux":
        assert str(entry) in Path("/proc/self/maps").read_text()
    first.train.images.zero_()
    assert_is_idx(load(source))
    assert entry.stat().st_ino == inode


def test_a_changed_source_replaces_its_entry(tmp_path, cache_dir):
    path = write_idx(tmp_path / "set") / "t10k-labels-idx1-ubyte"
    assert_is_idx(load(str(path.parent)))
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    os.utime(path, (1, 1))  # A coarse clock might not have ticked since the first write.
    assert load(str(path.parent)).test.labels.tolist() == [3, 0, 1]
    assert len(list(cache_dir.glob("images/*.pixels"))) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda _: bytes(4), lambda d: d[:-9], lambda d: d[:-1] + bytes([d[-1] ^ 1])],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, cache_dir, damage):
    source = str(write_idx(tmp_path / "set"))
    load(source)
    (entry,) = cache_dir.glob("images/*.pixels")
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert_is_idx(load(source))
    assert entry.read_bytes() == whole


def test_the_wait_for_the_lock_is_bounded(tmp_path, cache_dir, monkeypatch):
    source = str(write_idx(tmp_path / "set"))
    load(source)
    (entry,) = cache_dir.glob("images/*.pixels")
    entry.unlink()
    monkeypatch.setattr(cache, "LOCK_TIMEOUT_S", 0.1)
    with filelock.FileLock(entry.with_suffix(".lock")), pytest.raises(DataError, match="held by"):
        load(source)


def test_processes_that_start_together_download_once(server):
    script = (
        "from samestep.recipes.images.data import load, named\n"
        "from samestep.recipes.images.data.named import Remote\n"
        f"named.NAMED['mnist'] = {named.NAMED['mnist']!r}\n"
        "print('ready', flush=True); input()\n"
        "print(int(load('mnist').train.images.sum()))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        print(file=process.stdin, flush=True)
    sums = [int(process.communicate(timeout=60)[0]) for process in processes]
    assert sums == [GREY[:9].sum()] * 2
    assert len(server.requests) == 4
