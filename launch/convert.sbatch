#!/bin/bash
# sbatch launch/convert.sbatch SOURCE DESTINATION [--critic]
#
# Converts a model or exports a run, with no GPU. It finds its environment as train.sbatch does.
#SBATCH --job-name=easyppo-convert --nodes=1 --ntasks=1 --cpus-per-task=4
set -euo pipefail

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
if [[ -d ${HF_HOME:-} ]]; then mounts+=,$HF_HOME; fi
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=$PATH:$PWD/.venv/bin") ;;
  *.sif) inside=(apptainer exec --bind "$mounts" "$EASYPPO_IMAGE") ;;
  *) # By default Pyxis gives a container no home, which holds the model cache and the logins, and no writable /tmp.
    inside=(--container-image="$EASYPPO_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
    inside+=(--container-mount-home --container-writable) ;;
esac

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "${inside[@]}" megatron-easyppo convert "$@"
