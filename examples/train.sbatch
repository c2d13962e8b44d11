#!/bin/bash
# sbatch examples/train.sbatch
# Submitting it again resumes the run, on any number of tasks.
#SBATCH --job-name=sunformer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
# SIGTERM two minutes before the time limit makes the run save and exit.
#SBATCH --signal=TERM@120

srun --kill-on-bad-exit sunformer train --config=shakespeare_char --workdir=runs/shakespeare
