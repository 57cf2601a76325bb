#!/usr/bin/env bash
# Submit an array job over the participants, then a group job that waits for it.
#
#   examples/slurm.sh BIDS_DIR OUTPUT_DIR [options of bidsmvpa]
#
# BIDSMVPA is the command, by default `bidsmvpa`; for a container, "apptainer run --cleanenv bidsmvpa.sif".
# CPUS, MEM (in MB) and TIME are each job's resources. Slurm's variables, such as SBATCH_PARTITION, apply.
set -euo pipefail

if (($# < 2)); then
    echo "usage: $0 BIDS_DIR OUTPUT_DIR [options of bidsmvpa]" >&2
    exit 64
fi
bids=$(realpath "$1") out=$(realpath -m "$2") cpus=${CPUS:-2} mem=${MEM:-4000}
shift 2
read -ra command <<<"${BIDSMVPA:-bidsmvpa}"

subjects=()
for directory in "$bids"/sub-*/; do
    [[ -d $directory ]] && subjects+=("$(basename "$directory")")
done
if ((${#subjects[@]} == 0)); then
    echo "$bids has no sub-* directory. Give a BIDS dataset." >&2
    exit 18
fi
mkdir -p "$out/logs"

# A clean container cannot see Slurm's variables, so the resources are passed as options too.
options=(--nprocs "$cpus" --mem "$mem" "$@")
submit() { sbatch --parsable --cpus-per-task "$cpus" --mem "$mem" --time "${TIME:-1:00:00}" "$@" | cut -d';' -f1; }

array=$(submit --job-name bidsmvpa --array "0-$((${#subjects[@]} - 1))" --output "$out/logs/slurm-%A_%a.log" <<JOB
#!/usr/bin/env bash
subjects=(${subjects[@]@Q})
exec ${command[@]@Q} ${bids@Q} ${out@Q} participant ${options[@]@Q} --participant-label "\${subjects[SLURM_ARRAY_TASK_ID]}"
JOB
)
# afterany: one participant's failure does not block the group, whose report names the missing participants.
group=$(submit --job-name bidsmvpa-group --dependency "afterany:$array" --output "$out/logs/slurm-%j.log" <<JOB
#!/usr/bin/env bash
exec ${command[@]@Q} ${bids@Q} ${out@Q} group ${options[@]@Q}
JOB
)
echo "Participants: job $array. Group: job $group. Logs: $out/logs"
