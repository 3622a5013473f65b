#!/bin/bash
# sbatch launch/convert.sbatch SOURCE DESTINATION [--critic]
#
# Converts a model or exports a run, with no GPU. It finds its environment as train.sbatch does.
#SBATCH --job-name=easyppo-convert --nodes=1 --ntasks=1 --cpus-per-task=4
set -euo pipefail

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=$PATH:$PWD/.venv/bin") ;;
  *.sif) inside=(apptainer exec --bind "$mounts" "$EASYPPO_IMAGE") ;;
  *) inside=(--container-image="$EASYPPO_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD") ;;
esac

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "${inside[@]}" megatron-easyppo convert "$@"
