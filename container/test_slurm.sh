#!/usr/bin/env bash
# Run examples/slurm.sh on a private one-node Slurm on loopback, and compare it with a run without Slurm.
#
#   sudo container/test_slurm.sh WORK_DIR
#
# Needs Debian's slurmctld, slurmd, slurm-client and munge, and bidsmvpa on the PATH.
set -euo pipefail
project_directory=$(realpath "$(dirname "$0")/..")
work_directory=$(realpath -m "${1:?WORK_DIR is required, and must not exist}")
mkdir "$work_directory" && cd "$work_directory" && mkdir state spool
export SLURM_CONF=$work_directory/slurm.conf
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$work_directory/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=$work_directory/state
SlurmdSpoolDir=$work_directory/spool
SlurmctldPidFile=$work_directory/slurmctld.pid
SlurmdPidFile=$work_directory/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
daemon_pids=()
trap 'kill "${daemon_pids[@]}"' EXIT
start_daemon() {
    "$@" >"$1.log" 2>&1 &
    daemon_pids+=($!)
    sleep 1
}
mungekey --create --keyfile munge.key
start_daemon munged --foreground --force --key-file munge.key --socket "$work_directory/munge.socket" --pid-file munged.pid --seed-file munged.seed
start_daemon slurmctld -D
start_daemon slurmd -D -N localhost

bidsmvpa --demo demo >/dev/null 2>&1
mask_prefix=$work_directory/demo/bids/derivatives/masks/space-MNI152NLin2009cAsym
CPUS=1 MEM=2000 "$project_directory/examples/slurm.sh" demo/bids "slurm's out" \
    --roi "signal=${mask_prefix}_desc-signal_mask.nii.gz" --control-roi "control=${mask_prefix}_desc-control_mask.nii.gz"
for _ in $(seq 300); do
    [[ -n $(squeue --noheader) ]] || break
    sleep 1
done
diff <(cat demo/out/{sub-*/func,group}/*desc-mvpa_scores.tsv) <(cat "slurm's out"/{sub-*/func,group}/*_scores.tsv)
echo "The array job and the group job gave the scores of a run without Slurm."
