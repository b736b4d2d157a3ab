# Sourced by the sbatch files beside it: ntp_launch RUN_DIR [LAUNCH FLAGS] [SCRIPT.py] FLAGS...
#
# Runs one `megatron-ntp run` on each node until training is done. RUN_DIR, on a shared file
# system, gets the checkpoints and the event log, and is all that a requeued job needs.
# The array srun_flags may hold more flags for srun. REPLACE_NODE is the command that asks the queue
# for another node; set it to nothing if the job is to ask for none.
: "${REPLACE_NODE=$(printf %q "$(realpath "$(dirname "${BASH_SOURCE[0]}")")/replace_node.sh")}"

ntp_launch() {
  local run_dir=$1 status=0 before end
  shift
  before=$(tail -n 1 "$run_dir/ntp/events.jsonl" 2>/dev/null) || true
  # Without the first three flags, Slurm answers the loss of one node by ending the others.
  srun --no-kill --kill-on-bad-exit=0 --wait=0 --ntasks-per-node=1 "${srun_flags[@]}" \
    megatron-ntp run --respawn-after "${RESPAWN_AFTER:-60}" \
    ${REPLACE_NODE:+--replace-node "$REPLACE_NODE"} "$@" \
    --save "$run_dir/checkpoints" --load "$run_dir/checkpoints" \
    --exit-signal-handler --exit-signal SIGTERM \
    --enable-ntp --ntp-log-dir "$run_dir/ntp" || status=$?
  # Those of a coordinator that was lost are still in the queue.
  [ -z "$REPLACE_NODE" ] || squeue --me --noheader --states=PENDING --format='%i %j' |
    awk -v name="ntp-node-$SLURM_JOB_ID-" 'index($2, name) == 1 { print $1 }' | xargs -r scancel || true
  end=$(tail -n 1 "$run_dir/ntp/events.jsonl" 2>/dev/null) || true
  # srun reports a lost node as a failure, even when the job went on and finished without it.
  [[ $end != "$before" && $end == *'"event": "finished"'* ]] || return "$status"
  # To Slurm, a pre-empted job that saves and exits within its grace time is complete.
  if [[ $end == *'"reason": "signal"'* ]] &&
    scontrol show job "$SLURM_JOB_ID" | grep -q ' PreemptTime=[0-9]'; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
}
