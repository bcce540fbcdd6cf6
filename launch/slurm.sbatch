#!/bin/bash
# One process on each node, sharing the work of `piven tabular` or `piven images`:
#
#   sbatch --nodes=4 launch/slurm.sbatch tabular --config=uci:protein --workdir=runs/protein
#
# Add --gpus-per-node for GPUs. The workdir must be on storage that every node can read. The job
# saves a checkpoint two minutes before its time limit or on pre-emption, and resumes from it when
# it is requeued or submitted again.
#
#SBATCH --job-name=piven
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=${PIVEN_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# The inner shell expands SLURM_PROCID, which differs between tasks.
exec srun --cpu-bind=none bash -c 'exec piven "$@" --process_id="$SLURM_PROCID"' piven \
  "$@" --coordinator="$first_node:$port" --num_processes="$SLURM_JOB_NUM_NODES"
