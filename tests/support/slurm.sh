#!/bin/bash
# slurm.sh FOLDER, as root: a real two-node Slurm with its state in FOLDER, until standard input closes.
#
# It lives in namespaces of its own, so nothing outside can reach it and no process outlives it. The nodes differ in
# name, network stack and /dev/shm, so that a job which assumes one machine fails. Prints "ready" when jobs can start.
set -euo pipefail
if [[ $$ != 1 ]]; then
  exec unshare --net --uts --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
state=$1
export SLURM_CONF=$state/slurm.conf

hostname node1
printf '%s\n' "127.0.0.1 localhost" "10.77.0.1 node1" "10.77.0.2 node2" >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts
mount -t tmpfs -o size=16G none /dev/shm

unshare --net --uts --mount sleep infinity &
node2=$!
until [[ $(readlink /proc/$node2/ns/net) != "$(readlink /proc/1/ns/net)" && $(</proc/$node2/comm) == sleep ]]; do
  sleep 0.05
done
on_node2() { nsenter --target $node2 --net --uts --mount "$@"; }
ip link add fabric1 type veth peer name fabric2 netns $node2
sh -ec 'ip link set lo up; ip address add 10.77.0.1/24 dev fabric1; ip link set fabric1 up'
on_node2 sh -ec 'ip link set lo up; ip address add 10.77.0.2/24 dev fabric2; ip link set fabric2 up
  hostname node2; mount -t tmpfs -o size=16G none /dev/shm'

# Slurm counts a GPU only if it has a device file. Without its flag it would also name them in CUDA_VISIBLE_DEVICES.
mkdir "$state/controller" "$state/alias1" "$state/alias2"
for index in {0..7}; do mknod "$state/gpu$index" c 1 3; done
echo "Name=gpu File=$state/gpu[0-7] Flags=no_gpu_env" >"$state/gres.conf"

# As on many sites, Slurm's names for the nodes are not in DNS, and a job that asks for no memory gets little.
# pgid tracking passes signals to a job's tasks but not to their detached children, as sites' cgroup tracking does.
cat >"$SLURM_CONF" <<CONFIG
ClusterName=tests
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=5
StateSaveLocation=$state/controller
SlurmctldPidFile=$state/controller/pid
SlurmctldLogFile=$state/controller.log
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n/pid
SlurmdLogFile=$state/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
DefMemPerCPU=100
NodeName=alias[1-2] NodeHostname=node[1-2] CPUs=64 RealMemory=1000000 Gres=gpu:8
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONFIG

mungekey --create --keyfile="$state/munge.key"
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
  --pid-file="$state/munge.pid" --seed-file="$state/munge.seed" --log-file="$state/munge.log"
slurmctld -c
slurmd
on_node2 slurmd
until [[ $(sinfo --noheader --format='%D %t') == "2 idle" ]]; do
  if ((SECONDS > 60)); then exit 1; fi
  sleep 0.2
done
echo ready
read -r || true
