"""Unedited programs equal torchrun with gloo, and have the same bits however they are hosted."""

import importlib
from pathlib import Path

import pytest
import torch
from launches import on_hosts, run, torchrun
from loop_checks import fork_jobs_from_here
from processes import results

SCRIPT = Path(__file__).with_name("stock_programs.py")
OF_TORCH = [
    *("tensor_parallel", "fsdp2", "zero_redundancy", "relu_summed_over_a_pair", "ddp"),
    *("ddp_small_buckets", "ddp_static_graph", "ddp_unused_parameters", "ddp_accumulation"),
    *("ddp_uneven_inputs", "ddp_sparse_gradients", "ddp_power_sgd"),
]
OF_FRAMEWORKS = ["accelerate", "trainer", "grpo", "fabric", "lightning_manual", "pytorch_lightning"]
SLOW_IMPORTS = "lightning", "pytorch_lightning", "transformers.trainer", "trl.trainer.grpo_trainer"


def compare(root, names, ranks, counts, hosts, imports=()):
    """Gives the weights. `counts` are the values of -n on one host, where each rank does its own
    importing, as a user's does. In the other launches the ranks inherit `imports`.
    """

    def weights_of(label, launch):
        (folder := root / label).mkdir()
        ended = launch(SCRIPT, folder, *names)
        return ended, {name: torch.load(folder / f"{name}.pt") for name in names}

    def checked(ended):
        assert len({each.digest for each in ended}) == 1
        return ended[0].digest

    def with_imports():
        for name in imports:
            importlib.import_module(name)
        fork_jobs_from_here()
        return (
            weights_of("torchrun", lambda *words: torchrun(ranks, *words))[1],
            weights_of("hosts", lambda *words: checked(on_hosts(hosts, ranks, *words))),
        )

    [(theirs, *found)] = results(1, with_imports, wait_s=400, environment={"HF_HUB_OFFLINE": "1"})
    found += [weights_of(str(n), lambda *w, n=n: run(ranks, "-n", n, *w).digest) for n in counts]
    digest, ours = found[0]
    for other_digest, other in found[1:]:
        assert other_digest == digest
        torch.testing.assert_close(other, ours, rtol=0, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
    for name, (before, after) in ours.items():
        assert max((after[key] - before[key]).abs().max() for key in before) > 1e-3, name
    return ours


def test_torch_s_own_ways_to_train(tmp_path):
    found = compare(tmp_path, OF_TORCH, 4, counts=[1, 2, 3], hosts=3)
    torch.testing.assert_close(found["ddp_small_buckets"], found["ddp"], rtol=0, atol=0)


@pytest.mark.timeout(600)
def test_frameworks(tmp_path):
    compare(tmp_path, OF_FRAMEWORKS, 4, counts=[1], hosts=2, imports=SLOW_IMPORTS)
