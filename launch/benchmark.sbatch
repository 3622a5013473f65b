#!/bin/bash
# sbatch [--nodes=N] launch/benchmark.sbatch step CONFIG... key=value... [--against OVERLAY]
#
# Runs `step` or `update` of tools/benchmark, from a clone. It finds its environment as train.sbatch does.
#SBATCH --job-name=easyppo-benchmark --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32 --mem=0
set -euo pipefail
unset SLURM_GPUS_PER_NODE # or srun would hold the default above against a --gres flag

mounts=$PWD${EASYPPO_MOUNTS:+,$EASYPPO_MOUNTS}
if [[ -d ${HF_HOME:-} ]]; then mounts+=,$HF_HOME; fi
case ${EASYPPO_IMAGE:-} in
  "") inside=(env "PATH=${VIRTUAL_ENV:-$PWD/.venv}/bin:$PATH") ;;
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
  python tools/benchmark "$@" --nodes="$SLURM_JOB_NUM_NODES" --head="$head"
