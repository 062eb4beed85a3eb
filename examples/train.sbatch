#!/bin/bash
# Trains across as many time limits as it takes: sbatch examples/train.sbatch train.py --my-flag 3
# The script's Run needs a folder. Flags given to sbatch override these.
#SBATCH --job-name=samestep
#SBATCH --ntasks=4
#SBATCH --time=04:00:00
# Two minutes before the limit the run is told to save and stop. Allow for one step and one save.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# On some clusters the first task to stop would otherwise get the others killed.
srun --kill-on-bad-exit=0 python -u "$@"
status=$?

# 75 means that the run has saved and stopped, and that the same command goes on from there.
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
