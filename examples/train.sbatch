#!/bin/bash
# sbatch examples/train.sbatch
# Submitting it again resumes the run, on any number of tasks.
#SBATCH --job-name=sunformer
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
# The allocation outlives a host that fails.
#SBATCH --no-kill
# SIGTERM to the launcher, two minutes before the time limit, makes the run save and exit.
#SBATCH --signal=B:TERM@120

export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # since Slurm 22.05, srun does not inherit it
exec sunformer launch --slurm --processes="$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))" -- \
  train --config=shakespeare_char --workdir=runs/shakespeare
