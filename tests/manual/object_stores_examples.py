"""The checks of docs/object-stores.md, against an S3 server on loopback."""

from pathlib import Path

import torch
from example_jobs import fit, in_plain_torch, on, starts_jobs

import samestep


@starts_jobs
def in_a_bucket(example):
    from object_store import object_store

    def script(epochs):
        with example(samestep=samestep)["run"] as run:
            return run.steps, fit(run, epochs)

    with object_store(Path("cache").absolute()) as store:
        store.client.create_bucket(Bucket="my-bucket")
        on(1, script, 1, environment=store.environment)
        other_disk = {**store.environment, "XDG_CACHE_HOME": str(Path("other").absolute())}
        began_at, weight = on(2, script, 2, environment=other_disk)
    assert began_at == 4
    torch.testing.assert_close(weight, in_plain_torch()[0])
