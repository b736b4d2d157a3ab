#!/bin/bash
# For `megatron-ntp run --replace-node "replace_node.sh [SBATCH FLAGS]"`: queues a job of one node,
# like those of the running job and for the time that it has left, which then joins it.
# It runs on one of the job's nodes, and lasts as long as what it has queued.
set -euo pipefail
job=${MEGATRON_NTP_JOB_ID:?the job does not run under Slurm}
name=ntp-node-$job-$MEGATRON_NTP_REQUEST

flags=(--job-name="$name" --nodes=1 --ntasks-per-node="$MEGATRON_NTP_TASKS" --exclusive --mem=0)
flags+=(--no-requeue --signal=TERM@120 --output="${MEGATRON_NTP_LOG_DIR//%/%%}/output-job-%j.log")
mapfile -t values < <(squeue --noheader --jobs="$job" --format=$'%P\n%a\n%q\n%v\n%f\n%L')
values+=("${SLURM_GPUS_ON_NODE:-}" "$(megatron-ntp exclude "$MEGATRON_NTP_LOG_DIR")")
options=(partition account qos reservation constraint time gpus-per-node exclude)
[ ${#values[@]} = ${#options[@]} ] || { echo "squeue does not know job $job" >&2; exit 1; }
for index in "${!options[@]}"; do
  [[ ${values[index]} =~ ^(\(null\))?$ ]] || flags+=("--${options[index]}=${values[index]}")
done

# They describe this node's task, and the new one would take them for its own.
for variable in $(compgen -e); do
  case $variable in
    SLURM_CONF | SLURM_CONF_SERVER) ;;
    SLURM_* | SLURMD_* | CUDA_VISIBLE_DEVICES | MEGATRON_NTP_RACK | RANK | LOCAL_RANK) unset "$variable" ;;
  esac
done

trap 'scancel --me --name="$name" --state=PENDING; exit 1' TERM
sbatch --wait "${flags[@]}" "$@" --wrap \
  'srun --kill-on-bad-exit=0 --wait=0 megatron-ntp run --rejoin --ntp-log-dir "$MEGATRON_NTP_LOG_DIR"' &
wait $!
# The job reads this only if no node has joined it.
exit 1
