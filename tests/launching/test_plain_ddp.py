"""`samestep run` in torchrun's place, for a script that doesn't use samestep."""

import subprocess
import sys

SCRIPT = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.tensor([1.0 + dist.get_rank()])).backward()
print(f"gradient {model.module.weight.grad.item()}\\n", end="", flush=True)
dist.barrier()
# After DDP, gloo's threads outlive destroy_process_group. Now and then one of them aborts the
# process while Python ends, under torchrun too.
os._exit(0)
"""


def test_a_plain_ddp_script_runs(tmp_path):
    (tmp_path / "ddp.py").write_text(SCRIPT)
    flags = ["--standalone", "--nproc_per_node", "2"]
    command = [sys.executable, "-m", "samestep", "run", *flags, tmp_path / "ddp.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "gradient 1.5\n" * 2), done.stderr
