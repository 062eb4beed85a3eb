"""All checkpoints of a run share the file of its frozen weights. Damage to it spoils none."""

import pytest
import torch
from large_state import network, train
from processes import Job, failure, results

import samestep

HARMS = {
    "a flipped bit": lambda path: path.write_bytes(flipped(path.read_bytes())),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "removed": lambda path: path.unlink(),
}


def flipped(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


def only_constant(run):
    (path,) = run.glob("constants/*.safetensors")
    return path


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return results(1, train, tmp_path_factory.mktemp("unbroken"), 6)[0][:2]


@pytest.mark.parametrize("harm", HARMS)
def test_the_next_save_writes_it_again(tmp_path, unbroken, harm):
    def damage(run, step, _):
        if step == 4 and run.rank == 0:  # by now the save of step 2 is done
            HARMS[harm](only_constant(tmp_path))

    def script():
        train(tmp_path, 6, damage)
        model = network(seed=1)
        assert samestep.load(tmp_path, model) == 6
        return samestep.digest(model)

    assert results(1, script) == [unbroken[0]]


@pytest.mark.parametrize(("harm", "count"), list(zip(HARMS, (1, 2, 3), strict=True)))
def test_a_resume_writes_it_again(tmp_path, unbroken, harm, count):
    results(2, train, tmp_path, 4)
    whole = (path := only_constant(tmp_path)).read_bytes()
    HARMS[harm](path)
    assert results(count, train, tmp_path, 6)[0] == (*unbroken, 4)
    assert path.read_bytes() == whole


def test_a_resume_from_a_bucket_writes_it_again(store, unbroken):
    results(1, train, "s3://runs/run", 4, environment=store.environment)
    ((name, whole),) = store.contents("run/constants/").items()
    store.write(f"run/constants/{name}", flipped(whole))
    first, _ = Job(2, train, "s3://runs/run", 6, environment=store.environment).wait()
    assert first.value == (*unbroken, 4), first.output
    assert "was damaged, and is written again" in first.output
    assert store.read(f"run/constants/{name}") == whole


def test_other_frozen_weights_do_not_take_its_place(tmp_path):
    def with_another_base():
        with samestep.Run(tmp_path, lanes=4, threads=1) as run:
            model = network(seed=1)
            optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
            run.track(model=model, optimizer=optimizer)

    results(1, train, tmp_path, 4)
    HARMS["a flipped bit"](path := only_constant(tmp_path))
    damaged = path.read_bytes()
    assert "frozen weights aren't those that it held" in failure(1, with_another_base)
    assert path.read_bytes() == damaged
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 2
