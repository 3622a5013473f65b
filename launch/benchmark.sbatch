#!/bin/bash
# sbatch [--nodes=N] launch/benchmark.sbatch step CONFIG... key=value... [--against OVERLAY]
#
# Runs `step` or `update` of tools/benchmark, from a clone. It finds its environment as train.sbatch does.
#SBATCH --job-name=easyppo-benchmark --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32
set -euo pipefail
unset SLURM_GPUS_PER_NODE # or srun would hold the default above against a --gres flag

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=${VIRTUAL_ENV:-$PWD/.venv}/bin:$PATH") ;;
  *.sif) inside=(apptainer exec --nv --bind "$mounts" "$EASYPPO_IMAGE") ;;
  *) inside=(--container-image="$EASYPPO_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD") ;;
esac

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 "${inside[@]}" \
  python tools/benchmark "$@" --nodes="$SLURM_JOB_NUM_NODES" --head="$(scontrol show hostnames | sed -n 1p)"
