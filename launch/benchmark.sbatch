#!/bin/bash
# This script measures the speed and memory of training on a cluster, with the `step` or the `update` command of
# tools/benchmark. Submit it from a clone of the repository.
#
#   sbatch [--nodes=N] launch/benchmark.sbatch step CONFIG... key=value... [--against OTHER_CONFIG]
#
# With --against, it also measures the job with that config added, such as algorithm/grpo, for comparison.
# It finds its virtual environment or container in the same way as train.sbatch.
#SBATCH --job-name=easyppo-benchmark --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32 --mem=0
set -euo pipefail
# If this variable stayed set, srun would apply the --gpus-per-node above even to a job submitted with --gres.
unset SLURM_GPUS_PER_NODE

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
if [[ -d ${HF_HOME:-} ]]; then mounts+=,$HF_HOME; fi
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=${VIRTUAL_ENV:-$PWD/.venv}/bin:$PATH") ;;
  *.sif) inside=(apptainer exec --nv --bind "$mounts" "$EASYPPO_IMAGE") ;;
  *) # By default Pyxis neither mounts the home folder, with its model cache and logins, nor makes /tmp writable.
    inside=(--container-image="$EASYPPO_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
    inside+=(--container-mount-home --container-writable)
    if [[ -d /dev/infiniband ]]; then export MELLANOX_VISIBLE_DEVICES=${MELLANOX_VISIBLE_DEVICES:-all}; fi ;;
esac
# The first node is the head. Use its address, because DNS may not know Slurm's name for it.
head=$(scontrol show hostnames | sed -n 1p)
head=$(scontrol show node "$head" | grep -oP 'NodeAddr=\K\S+' || echo "$head")

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 "${inside[@]}" \
  python tools/benchmark "$@" --nodes="$SLURM_JOB_NUM_NODES" --head="$head"
