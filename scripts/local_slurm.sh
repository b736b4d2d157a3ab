#!/usr/bin/env bash
# A real four-node Slurm on loopback, for trying job scripts. Needs root, and Debian's
# slurmctld, slurmd, slurm-client and munge.
#   local_slurm.sh start DIR    then: export SLURM_CONF=DIR/slurm.conf
#   local_slurm.sh stop DIR
set -euo pipefail
[ $# = 2 ] || { echo "usage: $0 start|stop DIR" >&2; exit 2; }
mkdir -p "$2"
dir=$(realpath "$2")
export SLURM_CONF=$dir/slurm.conf
nodes=(n1 n2 n3 n4)

free_port() {
  python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

start() {
  mkdir -p "$dir/state" "${nodes[@]/#/$dir/spool-}"
  (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
  munged --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" \
    --pid-file="$dir/munged.pid" --log-file="$dir/munged.log" --seed-file="$dir/munged.seed" 2>/dev/null
  cat >"$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$(free_port)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$dir/munge.socket
SlurmUser=root
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SlurmdTimeout=15
KillWait=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MailProg=/bin/true
CONF
  for node in "${nodes[@]}"; do
    echo "NodeName=$node NodeHostname=localhost NodeAddr=127.0.0.1 Port=$(free_port) CPUs=8"
  done >>"$SLURM_CONF"
  echo "PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=60" >>"$SLURM_CONF"
  echo "PartitionName=urgent Nodes=ALL State=UP PriorityTier=2" >>"$SLURM_CONF"
  slurmctld
  for node in "${nodes[@]}"; do slurmd -N "$node"; done
  for _ in $(seq 100); do
    [ "$(sinfo --noheader --partition=all --states=idle --format=%D)" = ${#nodes[@]} ] && return
    sleep 0.2
  done
  echo "the nodes did not come up; see $dir/*.log" >&2
  exit 1
}

is_running() {
  grep -qs '^State:\s*[^Z[:space:]]' "/proc/$1/status"
}

end() {
  local pids pid
  pids=$(cat "$@" 2>/dev/null) || true
  for pid in $pids; do kill "$pid" 2>/dev/null || true; done
  for pid in $pids; do
    for _ in $(seq 100); do
      is_running "$pid" || continue 2
      sleep 0.1
    done
    kill -KILL "$pid" 2>/dev/null || true
  done
}

stop() {
  scancel --full --signal=KILL --user="$(id -un)" 2>/dev/null || true
  sleep 1
  # They write their state as they go, so DIR can be removed only once they have gone.
  end "$dir"/slurmd-*.pid
  end "$dir/slurmctld.pid"
  end "$dir/munged.pid"
}

case $1 in start | stop) "$1" ;; *) echo "unknown action: $1" >&2 && exit 2 ;; esac
