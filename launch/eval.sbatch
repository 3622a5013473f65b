#!/bin/bash
# sbatch launch/eval.sbatch CONFIG... model.path=MODEL data.eval=FILE run.dir=FOLDER
#
# Scores a model or a checkpoint, into FOLDER/eval.json. It finds its environment as train.sbatch does.
#SBATCH --job-name=easyppo-eval --ntasks-per-node=1 --gpus-per-node=1 --cpus-per-task=8
set -euo pipefail
unset SLURM_GPUS_PER_NODE # or srun would hold the default above against a --gres flag

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=$PATH:$PWD/.venv/bin") ;;
  *.sif) inside=(apptainer exec --nv --bind "$mounts" "$EASYPPO_IMAGE") ;;
  *) inside=(--container-image="$EASYPPO_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD") ;;
esac

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 "${inside[@]}" \
  megatron-easyppo eval --nodes="$SLURM_JOB_NUM_NODES" --head="$(scontrol show hostnames | sed -n 1p)" "$@"
