#!/bin/bash
# This script finds problems before you queue a long job. It has two uses.
#
# Without a config, it tests a new cluster on tiny models, and ends with a table of passes and failures:
#
#   sbatch [--partition=...] launch/verify.sbatch
#
# With a config, it rehearses that job by running each phase of training briefly:
#
#   sbatch --nodes=N [--partition=...] launch/verify.sbatch CONFIG... key=value...
#
# Give a rehearsal the same flags and settings as you will give train.sbatch. Always give --nodes, because this script
# takes two nodes by default and train.sbatch takes one.
# It finds its virtual environment or container in the same way as train.sbatch.
#SBATCH --job-name=easyppo-verify --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32 --mem=0
#SBATCH --time=60
set -euo pipefail
# If this variable stayed set, srun would apply the --gpus-per-node above even to a job submitted with --gres.
unset SLURM_GPUS_PER_NODE

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
if [[ -d ${HF_HOME:-} ]]; then mounts+=,$HF_HOME; fi
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=$PATH:$PWD/.venv/bin") ;;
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
  megatron-easyppo verify --nodes="$SLURM_JOB_NUM_NODES" --head="$head" \
  "${@:-runs/verify_$SLURM_JOB_ID}"
