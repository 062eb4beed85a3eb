"""A run's name or URL means what it says, and files that aren't the run's stay as they are."""

import os

import pytest
from large_state import network, train
from processes import Job, results

import samestep
from samestep.cli import main

PATTERNS = ["seed[12]", "seed?", "seed*", "**", "seed"]


def kept(names):
    return sorted({name.split("/")[1] for name in names if name.startswith("checkpoints/step")})


def patterns_in_turn(root):
    """Each run prunes, resumes, and sets a checkpoint aside."""
    for name in PATTERNS:
        assert train(f"{root}/{name}", 4, keep=2)[2] == 0
        first = f"{root}/{name}/checkpoints/step-000000002"
        assert train(f"{root}/{name}", 6, keep=1, resume=first)[2] == 2
        assert samestep.load(f"{root}/{name}", network()) == 6


def test_a_name_in_a_bucket_is_no_pattern(store):
    results(1, train, "s3://runs/seed1", 4, environment=store.environment)
    before = store.contents("seed1/")
    results(1, patterns_in_turn, "s3://runs", environment=store.environment)
    assert store.contents("seed1/") == before
    for name in PATTERNS:
        assert kept(store.keys(f"{name}/")) == ["step-000000002", "step-000000006"]


def test_a_name_on_a_disk_is_no_pattern(tmp_path):
    def contents(name):
        files = (each for each in (tmp_path / name).rglob("*") if each.is_file())
        return {str(each.relative_to(tmp_path / name)): each.read_bytes() for each in files}

    results(1, train, tmp_path / "seed1", 4)
    before = contents("seed1")
    results(1, patterns_in_turn, tmp_path)
    assert contents("seed1") == before
    for name in PATTERNS:
        assert kept(contents(name)) == ["step-000000002", "step-000000006"]


REFUSED = {
    "gs://bucket/run": "can't use a gs:// URL",
    "az://bucket/run": "can't use a az:// URL",
    "abfs://bucket@account/run": "can't use a abfs:// URL",
    "https://127.0.0.1/run": "can't use a https:// URL",
    "gs:/bucket/run": "can't use a gs:// URL",
    "./here/s3:/bucket/run": "URL that was made into a local path",
    "s3://": "s3://bucket/name",
    "s3://runs/a::b": "can't hold '::'",
    "": "name is empty",
    " ": "name is empty",
}


def test_a_url_or_an_empty_name_never_becomes_a_folder(tmp_path):
    def script():
        os.chdir(tmp_path)
        for given, expected in REFUSED.items():
            with pytest.raises(samestep.SamestepError, match=expected):
                samestep.Run(given, lanes=1)
            with pytest.raises(samestep.SamestepError, match=expected):
                samestep.load(given, network())

    results(1, script)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["export", "report"])
def test_a_command_writes_no_file_under_a_url(tmp_path, command, monkeypatch, capsys):
    results(1, train, tmp_path / "run", 2)
    monkeypatch.chdir(tmp_path)
    assert main([command, "run", "-o", "s3://runs/out.safetensors"])
    assert "can't be a URL" in capsys.readouterr().err
    assert os.listdir() == ["run"]


def test_each_spelling_of_a_url_is_the_same_run(store, tmp_path):
    def script():
        os.chdir(tmp_path)
        spellings = "s3://runs/one", "s3://runs/one/", "S3://runs/one", "s3a://runs/one"
        return [train(url, 2 * n)[2] for n, url in enumerate(spellings, 1)]

    assert results(1, script, environment=store.environment) == [[0, 2, 4, 6]]
    assert not list(tmp_path.iterdir())
    results(1, train, (tmp_path / "local").as_uri(), 2)
    assert (tmp_path / "local/checkpoints/step-000000002").is_dir()


def test_markers_and_files_of_others_in_a_bucket_stay(store, tmp_path):
    markers = ["", "checkpoints/", "constants/", "checkpoints/step-000000009/", "notes/"]
    files = ["notes", "notes/a.txt", "checkpoints/README", "checkpoints/step-old/manifest.json"]
    files += ["constants/mine.safetensors", "checkpoints/step-000000008/mine.txt", "a//b"]
    theirs = dict.fromkeys(markers, b"") | dict.fromkeys(files, b"mine")
    for name, data in theirs.items():
        store.write(f"used/{name}", data)

    def script():
        train("s3://runs/used/", 4, keep=1)
        return train("s3://runs/used/", 6, keep=1)

    (end,) = results(1, script, environment=store.environment)
    assert end == (*results(1, train, tmp_path, 6)[0][:2], 4)
    now = store.contents("used/")
    assert {name: now.get(name) for name in theirs} == theirs
    assert not store.keys("used/checkpoints/step-000000004")


def test_a_delete_that_is_denied_is_reported_and_the_run_goes_on(store):
    store.on_request = lambda method, _: "403 Forbidden" if method in ("DELETE", "POST") else None
    (end,) = Job(
        1, lambda: train("s3://runs/kept", 6, keep=1), environment=store.environment
    ).wait()
    assert end.status == 0, end.output
    assert end.output.count("can't remove the old checkpoint s3://runs/kept/checkpoints") == 1
    assert len(kept(store.keys("kept/"))) == 3
