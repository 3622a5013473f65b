#!/bin/bash
# This script trains each of several methods with each of several seeds, as a Slurm job array with one task for each
# run.
#
#   sbatch --array=0-N [--nodes=...] launch/sweep.sbatch METHOD,METHOD... SEED,SEED... FOLDER CONFIG... key=value...
#   sbatch --array=0-5 launch/sweep.sbatch easyppo,ppo 0,1,2 runs/sweep my.yaml
#
# Each run goes to FOLDER/METHOD_seedSEED. A method is the name of a config in configs/algorithm, or your own YAML file.
# In a setting, {seed} is replaced by the run's seed. Each task runs train.sbatch, which must be in the same folder as
# this script.
#SBATCH --job-name=easyppo-sweep --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32 --mem=0
#SBATCH --requeue --open-mode=append --signal=B:USR1@60
set -euo pipefail

fail() { echo "error: $1" >&2 && exit 2; }
[[ $# -ge 4 && $2 =~ ^[0-9]+(,[0-9]+)*$ ]] || fail "expected METHOD,METHOD... SEED,SEED... FOLDER CONFIG..."
IFS=, read -ra methods <<<"$1"
IFS=, read -ra seeds <<<"$2"
folder=$3 runs=$((${#methods[@]} * ${#seeds[@]}))
shift 3
task=${SLURM_ARRAY_TASK_ID:-$runs}
((task < runs)) || fail "there are $runs runs: submit with --array=0-$((runs - 1))"
((SLURM_ARRAY_TASK_COUNT == runs)) || echo "warning: this array has $SLURM_ARRAY_TASK_COUNT of the $runs runs"

method=${methods[task / ${#seeds[@]}]} seed=${seeds[task % ${#seeds[@]}]}
name=$(basename "$method" .yaml)
[[ $method == */* || $method == *.yaml ]] || method=algorithm/$method
[[ $(basename --suffix=.yaml "${methods[@]}" | sort | uniq -d) == "" ]] || fail "two methods have the same name"

# Slurm runs a copy of this script, so ask Slurm for the original's path in order to find train.sbatch.
script=$(squeue --noheader --jobs="${SLURM_ARRAY_JOB_ID}_$task" --format=%o)
train=${script%%sweep.sbatch*}train.sbatch
[[ -f $train ]] || fail "there is no train.sbatch beside $script"
exec bash "$train" "${@//\{seed\}/$seed}" "$method" "run.seed=$seed" "run.dir=$folder/${name}_seed$seed"
