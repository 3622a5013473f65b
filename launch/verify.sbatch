#!/bin/bash
# sbatch [--partition=...] launch/verify.sbatch
#
# Tests a new cluster on tiny models, and ends with a table of passes and failures.
# It finds its environment as train.sbatch does.
#SBATCH --job-name=easyppo-verify --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32
#SBATCH --time=45
set -euo pipefail
unset SLURM_GPUS_PER_NODE # or srun would hold the default above against a --gres flag

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=$PATH:$PWD/.venv/bin") ;;
  *.sif) inside=(apptainer exec --nv --bind "$mounts" "$EASYPPO_IMAGE") ;;
  *) inside=(--container-image="$EASYPPO_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD") ;;
esac

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 "${inside[@]}" \
  megatron-easyppo verify --nodes="$SLURM_JOB_NUM_NODES" --head="$(scontrol show hostnames | sed -n 1p)" \
  "${1:-runs/verify_$SLURM_JOB_ID}"
