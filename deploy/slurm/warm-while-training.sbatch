#!/bin/sh
#SBATCH --job-name=warm-while-training
# Trains at once, while each node fetches its share of DATA. It needs no admin rights.
#   sbatch -N24 --ntasks-per-node=8 --gpus-per-node=8 warm-while-training.sbatch DATA python train.py
data=$1
shift

# Without --overlap on both steps, the second would wait for the first.
srun --overlap -N"$SLURM_NNODES" -n"$SLURM_NNODES" --ntasks-per-node=1 \
    ssdcache warm --shard auto -- "$data" &

srun --overlap "$@"
