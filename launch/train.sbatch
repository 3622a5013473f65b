#!/bin/bash
# sbatch [--nodes=N --time=... --partition=...] launch/train.sbatch CONFIG... key=value...
#
# Trains to the end, over as many time limits and lost nodes as that takes. Flags to sbatch override the lines below.
# It runs in the active virtual environment, else in ./.venv. For a container, set EASYPPO_IMAGE to an Apptainer .sif
# or a Pyxis image, and EASYPPO_MOUNTS to the folders that it needs beside this one, separated by commas.
#SBATCH --job-name=easyppo --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32 --mem=0
#SBATCH --requeue --open-mode=append --signal=B:USR1@60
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

job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}
retry() { for _ in {1..10}; do "$@" && return; sleep 5; done; return 1; } # a busy controller times out
ask() { SLURM_TIME_FORMAT=%s retry squeue --noheader --states=all --jobs="$job" --format="$1"; }
options=(--nodes="$SLURM_JOB_NUM_NODES" --head="$head")
deadline=$(ask %e)
if [[ $deadline =~ ^[0-9]+$ ]]; then options+=(--deadline="$deadline"); fi

# A file reaches the launcher however the site tracks processes, and even while the launcher is starting.
stop=$PWD/.easyppo-stop-$SLURM_JOB_ID
rm -f "$stop"
trap 'touch "$stop"' USR1 TERM
# The launcher counts its starts in this one, and leaves it behind if a node or a process has died or hangs.
restart=$PWD/.easyppo-restart-$SLURM_JOB_ID
starts=$(cat "$restart" 2>/dev/null || true)

# The launchers end each other. --wait is for one that fails before they have met.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 "${inside[@]}" \
  megatron-easyppo train "${options[@]}" --stop-file="$stop" --restart-file="$restart" "$@" &
step=$! status=0
while kill -0 $step 2>/dev/null; do wait $step || true; done # a trapped signal interrupts wait
wait $step || status=$?
rm -f "$stop"
# Unchanged, it is an earlier start's: this one failed before it began, as it does on a mistake in the config.
if [[ -e $restart && $(<"$restart") == "$starts" ]]; then rm "$restart"; fi

# 75 and 143: stopped with steps to go. A job that is no longer running was cancelled, or is Slurm's to requeue.
if [[ ($status == 75 || $status == 143 || -e $restart) && $(ask %T) == RUNNING ]]; then
  echo "requeueing job $job"
  trap - TERM
  retry scontrol requeue "$job"
fi
exit $status
