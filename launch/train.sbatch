#!/bin/bash
# This script trains a run to its end. The job requeues itself at a time limit or when a node fails, and resumes from
# its latest checkpoint. Flags that you give to sbatch override the defaults below.
#
#   sbatch [--nodes=N --time=... --partition=...] launch/train.sbatch CONFIG... key=value...
#
# It runs in the active virtual environment, or else in ./.venv. To use a container, set EASYPPO_IMAGE to an Apptainer
# .sif file or a Pyxis image. The folder that you submit from is mounted in the container; list any other folders that
# it needs in EASYPPO_MOUNTS, separated by commas.
#SBATCH --job-name=easyppo --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32 --mem=0
#SBATCH --requeue --open-mode=append --signal=B:USR1@60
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

job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}
retry() { for _ in {1..10}; do "$@" && return; sleep 5; done; return 1; } # A busy Slurm controller can time out.
ask() { SLURM_TIME_FORMAT=%s retry squeue --noheader --states=all --jobs="$job" --format="$1"; }
options=(--nodes="$SLURM_JOB_NUM_NODES" --head="$head")
deadline=$(ask %e)
if [[ $deadline =~ ^[0-9]+$ ]]; then options+=(--deadline="$deadline"); fi

# A signal asks the trainer to save and stop. It is passed on as a file, which reaches the trainer however the site
# tracks processes, and even while the trainer is still starting.
stop=$PWD/.easyppo-stop-$SLURM_JOB_ID
rm -f "$stop"
trap 'touch "$stop"' USR1 TERM
# The trainer counts its restarts in this file, and leaves the file behind if a node or a process dies or hangs.
restart=$PWD/.easyppo-restart-$SLURM_JOB_ID
starts=$(cat "$restart" 2>/dev/null || true)

# When one node fails, the trainer itself shuts down the others, so srun must not kill them. --wait ends them if a
# node fails before the nodes have connected to each other.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 "${inside[@]}" \
  megatron-easyppo train "${options[@]}" --stop-file="$stop" --restart-file="$restart" "$@" &
step=$! status=0
while kill -0 $step 2>/dev/null; do wait $step || true; done # A trapped signal interrupts wait, so wait again.
wait $step || status=$?
rm -f "$stop"
# An unchanged restart file was left by an earlier attempt. This attempt then failed before it could write the file, as
# happens after a mistake in the config, and must not be restarted.
if [[ -e $restart && $(<"$restart") == "$starts" ]]; then rm "$restart"; fi

# Exit statuses 75 and 143 mean that the run was stopped before its last step. A job that is no longer in the RUNNING
# state is left alone, because it was cancelled or Slurm will requeue it.
if [[ ($status == 75 || $status == 143 || -e $restart) && $(ask %T) == RUNNING ]]; then
  echo "requeueing job $job"
  trap - TERM
  retry scontrol requeue "$job"
fi
exit $status
