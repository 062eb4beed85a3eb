"""Sets that are larger than memory, or than the disk."""

import gzip
import io
import os
import resource
import shutil
import struct
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from samestep.recipes.images.data import DataError, disk, entry, load

# Each set decodes to 72 MiB, and may take 32 MiB of private memory to load and to go through.
COUNT = 384
WITH_LITTLE_MEMORY = """
import re, resource, sys
import pyarrow.parquet, pytest, torch
from samestep.recipes.images.data import load

used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 32 * 2**20, resource.RLIM_INFINITY))
pytest.raises(MemoryError, bytearray, 33 * 2**20)
for source in sys.argv[1:]:
    train = load(source).train
    order = torch.randperm(len(train.labels)).split(8)
    right = sum(train.images[rows].flatten(1)[:, -1].eq(train.labels[rows]).sum() for rows in order)
    print(int(right), train.images.nbytes // 2**20)
"""


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def bitmap(label):
    Image.new("RGB", (256, 256), (9, 9, label)).save(buffer := io.BytesIO(), "BMP")
    return buffer.getvalue()


def write_folders(folder, count):
    """Two classes, whose images end with their label."""
    for label in (0, 1):
        for split in ("train", "test"):
            (folder / split / str(label)).mkdir(parents=True)
        (first := folder / f"test/{label}/0.bmp").write_bytes(bitmap(label))
        for number in range(count // 2):
            os.link(first, folder / f"train/{label}/{number}.bmp")
    return folder


def write_tar(folder, suffix):
    options = {"mode": "w:gz", "compresslevel": 1} if suffix == ".tgz" else {"mode": "w"}
    with tarfile.open(folder.with_suffix(suffix), dereference=True, **options) as tar:
        tar.add(folder, "")
    return folder.with_suffix(suffix)


def write_idx(folder):
    folder.mkdir()
    for split, count in (("train", COUNT), ("t10k", 2)):
        labels = np.arange(count, dtype=np.uint8) % 7
        header = struct.pack(">4I", 0x803, count, 768, 256)
        images = gzip.compress(header + labels.repeat(768 * 256).tobytes(), 1)
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(images)
        header = struct.pack(">2I", 0x801, count)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    return folder


def write_parquet(folder):
    """Each split is one row group, so that reading a group at a time would not do."""
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    folder.mkdir()
    rows = [{"img": {"bytes": bitmap(label)}, "label": label} for label in (0, 1)]
    options = {"compression": "none", "use_dictionary": False, "write_batch_size": 4}
    for split, count in (("train", COUNT), ("test", 2)):
        table = pyarrow.Table.from_pylist(rows * (count // 2))
        parquet.write_table(table, folder / f"{split}.parquet", **options)
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings in RLIMIT_DATA")
def test_a_set_needs_little_private_memory(tmp_path):
    folder = write_folders(tmp_path / "set", COUNT)
    sources = [folder, write_tar(folder, ".tgz"), write_idx(tmp_path / "idx")]
    sources.append(write_parquet(tmp_path / "parquet"))
    # The limit also counts threads' stacks, and what Arrow's own allocator only reserves.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    command = [sys.executable, "-c", WITH_LITTLE_MEMORY, *sources]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    shutil.rmtree(tmp_path)  # pytest would keep these 400 MB.
    assert result.stdout.splitlines() == [f"{COUNT} 72"] * 4, result.stderr
    assert "Warning" not in result.stderr


@pytest.mark.parametrize(
    ("suffix", "what"), [("", "Decoded"), (".tar", "Decoded"), (".tgz", "Unpacked")]
)
def test_too_little_room_is_refused_before_decoding(tmp_path, monkeypatch, capsys, suffix, what):
    folder = write_folders(tmp_path / "set", 2)
    source = write_tar(folder, suffix) if suffix else folder
    free = SimpleNamespace(free=disk._SPARE_BYTES + 100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    with pytest.raises(DataError, match=f"{what}, {source} needs .* free bytes.*SAMESTEP_CACHE"):
        load(str(source))
    assert "Decoding" not in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["", ".tgz"])
def test_a_write_that_fails_blames_the_cache_and_leaves_nothing(tmp_path, cache_dir, suffix):
    folder = write_folders(tmp_path / "set", 16)
    source = str(write_tar(folder, suffix) if suffix else folder)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, before[1]))
    try:
        with pytest.raises(DataError, match=f"^{cache_dir} can't hold the data .*too large"):
            load(source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert {path.suffix for path in cache_dir.rglob("*") if path.is_file()} <= {".lock"}
    assert len(load(source).train.labels) == 16


def test_what_a_killed_process_left_is_removed(tmp_path, cache_dir):
    source = str(write_folders(tmp_path / "set", 2))
    load(source)
    (path,) = cache_dir.glob("images/*.pixels")
    path.rename(partial := path.with_name(f".{path.name}.1f.partial"))
    load(source)
    assert path.exists() and not partial.exists()


@pytest.mark.parametrize(
    ("place", "is_noticed"), [("label", True), ("end", True), ("length", True), ("between", False)]
)
def test_a_large_entry_is_only_spot_checked(tmp_path, cache_dir, monkeypatch, place, is_noticed):
    monkeypatch.setattr(entry, "CHECKED_WHOLE_BYTES", 2**16)
    source = str(write_folders(tmp_path / "set", 2))
    load(source)
    (path,) = cache_dir.glob("images/*.pixels")
    whole = path.read_bytes()
    at = {"label": whole.index(b"\n", 4) + 1, "between": 6000}.get(place, len(whole) - 1)
    path.write_bytes(whole[:at] + (b"" if place == "length" else b"\xff") + whole[at + 1 :])
    load(source)
    assert (path.read_bytes() == whole) == is_noticed
