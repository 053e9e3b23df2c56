#!/bin/sh
#SBATCH --job-name=warm-then-train
# Warms each node's share of DATA, then trains. It needs no admin rights.
#   sbatch -N24 --ntasks-per-node=8 --gpus-per-node=8 warm-then-train.sbatch DATA python train.py
data=$1
shift

# Without -n, srun would start the job's whole task count. A failed warm-up only costs time.
srun -N"$SLURM_NNODES" -n"$SLURM_NNODES" --ntasks-per-node=1 \
    ssdcache warm --shard auto -- "$data" || echo "Training on a cache that is not fully warm." >&2

srun "$@"
