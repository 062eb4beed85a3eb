"""Fine-tunes GPT-2 under a memory cap that the unsharded run can't meet, through a kill."""

import argparse
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

import samestep

_SAMESTEP = sys.executable, "-m", "samestep"
_EXAMPLE = Path(__file__).parents[1] / "examples/sharded_gpt2.py"


def start(processes, folder, cap_mb, *flags):
    def cap():
        if cap_mb:
            resource.setrlimit(resource.RLIMIT_DATA, (cap_mb * 10**6,) * 2)

    command = [*_SAMESTEP, "run", "-n", str(processes), _EXAMPLE, "--out", folder, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, preexec_fn=cap, start_new_session=True, **pipes)


def digest_of(job):
    output, _ = job.communicate()
    if job.returncode:
        raise SystemExit(output)
    return re.search(r"digest: (\w+)", output)[1], output


def kill_after_a_save(job, folder):
    while not list(folder.glob("checkpoints/step-*")):
        if job.poll() is not None:
            raise SystemExit(job.communicate()[0])
        time.sleep(0.2)
    workers = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    for pid in (*map(int, workers), job.pid):
        os.kill(pid, signal.SIGKILL)
    job.wait()


def main(root, cap_mb):
    expected, _ = digest_of(start(1, root / "whole", None, "--whole"))
    print(f"unsharded, 1 process, no cap: {expected}")
    output, _ = start(4, root / "too large", cap_mb, "--whole").communicate()
    if "can't allocate memory" not in output:
        raise SystemExit(f"The unsharded run didn't fail for memory:\n{output}")
    print(f"unsharded, 4 processes of {cap_mb} MB: out of memory")
    kill_after_a_save(start(4, root / "sharded", cap_mb), root / "sharded")
    found, output = digest_of(start(3, root / "sharded", cap_mb))
    step = re.search(r"resuming from .* after step (\d+)", output)[1]
    print(f"sharded, killed on 4 and resumed from step {step} on 3: {found}")
    subprocess.run([*_SAMESTEP, "export", root / "sharded", "-o", root / "tuned"], check=True)
    opened = samestep.digest(transformers.AutoModelForCausalLM.from_pretrained(root / "tuned"))
    print(f"from_pretrained: {opened}")
    if not expected == found == opened:
        raise SystemExit("The digests differ.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=int, default=2500, help="MB a process (default: 2500)")
    os.environ["SAMESTEP_TRANSPORT"] = "network"  # the cap wouldn't count shared memory
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().cap)
