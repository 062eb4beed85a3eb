"""`python benchmarks` lists what can be measured, and `python benchmarks NAME ...` measures it."""

import subprocess
import sys
from pathlib import Path

# Each is a script in this folder, whose docstring or --help has its arguments.
WHAT = {
    "ranks": "an unedited DDP script under --ranks, beside torchrun",
    "throughput": "lanes beside DDP, Accelerate and Fabric; with --link RATE, on two hosts",
    "phases": "where a step's time goes",
    "footprint": "a step's peak memory",
    "fronts": "run.parts, Trainer and Lightning, beside the same on DDP",
    "sharding": "run.shard beside FSDP2: memory, speed or counts",
    "tracing": "what the trace and audits cost",
    "checkpoints": "what a save and a resume cost",
    "resumes": "how many generated scripts resume exactly",
    "soak": "a run that is killed and resumed at random moments",
    "losses": "--min-processes: soak, takeover, mirrors or traffic",
    "collectives": "the lanes' collectives, beside gloo's",
    "failures": "how soon and how briefly a failure is reported, beside DDP",
    "gpu": "GPT-2 and ResNet-50 on a GPU, beside DDP",
}

name, *arguments = sys.argv[1:] or [""]
if name not in WHAT:
    print(__doc__, *(f"  {each:<12} {what}" for each, what in WHAT.items()), sep="\n")
    sys.exit(2 if name else 0)
launcher = ["-m", "samestep", "run", "-n", "2"] if name == "collectives" else []
script = Path(__file__).with_name(f"{name}.py")
sys.exit(subprocess.call([sys.executable, *launcher, script, *arguments]))
