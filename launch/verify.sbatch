#!/bin/bash
# sbatch [--partition=...] launch/verify.sbatch
# sbatch --nodes=N [--partition=...] launch/verify.sbatch CONFIG... key=value...
#
# With a config, it rehearses that job: give it the same flags and settings as you will give train.sbatch, and always
# --nodes, since this script takes two nodes by default and that one takes one.
# Without one, it tests a new cluster on tiny models, and ends with a table of passes and failures.
# It finds its environment as train.sbatch does.
#SBATCH --job-name=easyppo-verify --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32 --mem=0
#SBATCH --time=60
set -euo pipefail
unset SLURM_GPUS_PER_NODE # or srun would hold the default above against a --gres flag

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
if [[ -d ${HF_HOME:-} ]]; then mounts+=,$HF_HOME; fi
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=$PATH:$PWD/.venv/bin") ;;
  *.sif) inside=(apptainer exec --nv --bind "$mounts" "$EASYPPO_IMAGE") ;;
  *) # By default Pyxis gives a container no home, which holds the model cache and the logins, and no writable /tmp.
    inside=(--container-image="$EASYPPO_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
    inside+=(--container-mount-home --container-writable)
    if [[ -d /dev/infiniband ]]; then export MELLANOX_VISIBLE_DEVICES=${MELLANOX_VISIBLE_DEVICES:-all}; fi ;;
esac
# Slurm's name for a node need not be one that DNS knows, but its address is.
head=$(scontrol show hostnames | sed -n 1p)
head=$(scontrol show node "$head" | grep -oP 'NodeAddr=\K\S+' || echo "$head")

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 "${inside[@]}" \
  megatron-easyppo verify --nodes="$SLURM_JOB_NUM_NODES" --head="$head" \
  "${@:-runs/verify_$SLURM_JOB_ID}"
