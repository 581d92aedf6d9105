#!/bin/sh
# One daemon of a throwaway Slurm, whose files are all in FOLDER. It listens on every interface, so
# run it only in the network namespaces of tests/cluster.
#   slurm.sh FOLDER configure | munge | controller | node
set -eu
folder=$1
export SLURM_CONF="$folder/slurm.conf"

case $2 in
configure)
  mkdir -p "$folder/state"
  head -c 128 /dev/urandom >"$folder/munge.key"
  chmod 600 "$folder/munge.key"
  cat >"$SLURM_CONF" <<END
ClusterName=lab
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool-%n
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=node[0-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
END
  ;;
munge)
  exec munged --foreground --force --socket="$folder/munge.socket" --key-file="$folder/munge.key" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed"
  ;;
controller) exec slurmctld -D ;;
node) exec slurmd -D ;;
esac
