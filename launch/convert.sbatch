#!/bin/bash
# This script converts a Hugging Face model to Megatron's format, or exports a checkpoint or a run as a Hugging Face
# folder. It needs no GPU.
#
#   sbatch launch/convert.sbatch SOURCE DESTINATION [--critic]
#
# It finds its virtual environment or container in the same way as train.sbatch.
#SBATCH --job-name=easyppo-convert --nodes=1 --ntasks=1 --cpus-per-task=4
set -euo pipefail

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
if [[ -d ${HF_HOME:-} ]]; then mounts+=,$HF_HOME; fi
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=$PATH:$PWD/.venv/bin") ;;
  *.sif) inside=(apptainer exec --bind "$mounts" "$EASYPPO_IMAGE") ;;
  *) # By default Pyxis neither mounts the home folder, with its model cache and logins, nor makes /tmp writable.
    inside=(--container-image="$EASYPPO_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
    inside+=(--container-mount-home --container-writable) ;;
esac

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "${inside[@]}" megatron-easyppo convert "$@"
