"""What keeps the fronts' tests cheap: a framework is imported once, and a job runs many scripts."""

import functools
import io
import os
import pickle
from multiprocessing import forkserver
from unittest import mock

import pytest
from processes import results

_ALWAYS = ["torch._dynamo", "pytest", "cloudpickle", "samestep.run", "samestep.nn"]
_MODELS = [f"transformers.models.{each}.modeling_{each}" for each in ("gpt2", "bert", "t5")]
_TRL = [f"trl.trainer.{each}_trainer" for each in ("sft", "dpo", "kto", "reward", "grpo")]
_IMPORTS = {
    "lightning": ["samestep.lightning", "torchmetrics"],
    "hf": ["samestep.hf", "peft", "datasets", "sentence_transformers", *_MODELS, *_TRL],
}


@functools.cache
def _server(framework):
    server = forkserver.ForkServer()
    server.set_forkserver_preload(_ALWAYS + _IMPORTS[framework])
    # A stock trainer's idle threads would spin.
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        server.ensure_running()
    return server


def server_with(framework):
    """In this block each job begins with the framework imported."""
    connect = _server(framework).connect_to_new_process
    return mock.patch.object(forkserver, "connect_to_new_process", connect)


def forked_with(framework):
    """A module's fixture, after which each of its jobs begins with the framework imported."""

    @pytest.fixture(scope="module", autouse=True)
    def fixture(hurried_interpreters):
        with server_with(framework):
            yield

    return fixture


def _collect(scripts, *arguments):
    # As bytes, or each save would search all the results so far for changes.
    found = b""
    for name, value in scripts(*arguments):
        found += pickle.dumps((name, value))
        del value
    return found


def by_name(count, scripts, *arguments):
    """For each of `count` processes, a dict of the names and values that `scripts` yields."""
    found = []
    for data in results(count, _collect, scripts, *arguments, wait_s=500):
        stream, pairs = io.BytesIO(data), []
        while stream.tell() < len(data):
            pairs.append(pickle.load(stream))
        found.append(dict(pairs))
    return found
