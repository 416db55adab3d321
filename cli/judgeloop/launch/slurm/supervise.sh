# shellcheck shell=bash disable=SC2154
# What every job does around its process. It is bash because the nodes may have no Python outside the image.
#
# The trainer's job submits what is missing, and a service's job ends once no trainer is queued. So no way
# of ending leaves a job behind. Jobs know each other by name, which a resubmission keeps.
#
# The job's script sets: folder, log, events, name, role, services, variables, max_restarts, poll_seconds.

INCURABLE=2
SOON_SECONDS=600
child="" learners="" next_look=0 warned="" ended="" retiring=()
# A user's preferences for these commands could hide a job.
unset "${!SQUEUE_@}" "${!SCANCEL_@}"
trap 'warned=1' USR1
# A cancel, a requeue or the limit itself. Some clusters send this to every process, some only to this one.
trap 'ended=1' TERM

say() { echo "$(date +%FT%T%z) $role job $SLURM_JOB_ID: $*" | tee -a "$events"; }

start() {
    say "Starting on $(hostname)."
    env "${variables[@]}" bash "$folder/python.sh" -m judgeloop "$@" &
    child=$!
}

# start_learners RECIPE [KEY=VALUE...]: on the job's other nodes. Slurm ends them when this script ends.
start_learners() {
    local others=$((SLURM_JOB_NUM_NODES - 1))
    ((others)) || return 0
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --kill-on-bad-exit \
        --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --label \
        env "${variables[@]}" bash "$folder/python.sh" -m judgeloop serve learner "$@" \
        >>"${log%/*}/learner.log" 2>&1 &
    learners=$!
}

learners_lost() { [[ -n $learners ]] && ! kill -0 "$learners" 2>/dev/null; }

running() { kill -0 "$child" 2>/dev/null; }

# A signal cuts `wait` short, but not a command in the foreground.
nap() {
    sleep 1 &
    wait $!
}

# Fails if the controller does not answer, which must not read as an empty queue.
look() { queue=$(SLURM_TIME_FORMAT=%s squeue --all --noheader --user "$UID" --format '%j %i %T %e'); }

look_if_due() {
    ((SECONDS >= next_look)) && next_look=$((SECONDS + poll_seconds)) && look
}

# ids ROLE [STATE]: that role's jobs at the last look, apart from this one.
ids() {
    awk -v name="$name-$1" -v state="${2:-}" -v own="$SLURM_JOB_ID" \
        '$1 == name && $2 != own && (state == "" || $3 == state) { print $2 }' <<<"$queue"
}

release() {
    local each
    look || return
    for each in trainer "${services[@]}"; do ids "$each"; done | xargs --no-run-if-empty scancel
}

restarts() { cat "$folder/$1.restarts" 2>/dev/null || echo 0; }

may_restart() {
    (($(restarts "$1") < max_restarts)) && return
    say "The $1 job has used its $max_restarts restarts (slurm.max_restarts). Launch again to go on."
    return 1
}

# resubmit ROLE [OPTION...]
resubmit() {
    local id count=$(($(restarts "$1") + 1))
    id=$(
        # What describes this allocation must not reach the next.
        for variable in "${!SLURM_@}" "${!CUDA_VISIBLE@}" "${!ROCR_VISIBLE@}" GPU_DEVICE_ORDINAL TMPDIR; do
            [[ $variable == SLURM_CONF* ]] || unset "$variable"
        done
        sbatch --parsable "${@:2}" "$folder/$1.sbatch"
    ) || { say "Slurm refused another $1 job."; return 1; }
    echo "$count" >"$folder/$1.restarts"
    say "Submitted the $1 job again as ${id%%;*} (restart $count of $max_restarts)."
}

# Fails once a service has used its restarts.
replace_services() {
    local each
    for each in "${services[@]}"; do
        [[ -n $(ids "$each") ]] && continue
        may_restart "$each" || return
        resubmit "$each"
    done
    return 0
}

services_run() {
    local each
    for each in "${services[@]}"; do [[ -n $(ids "$each" RUNNING) ]] || return; done
}

# Jobs that began together end together. Replacing those services now lets the next trainer wait for them.
replace_expiring_services() {
    local each id
    look || return
    for each in "${services[@]}"; do
        id=$(awk -v name="$name-$each" -v own="$SLURM_JOB_ID" -v soon="$SOON_SECONDS" '
            $2 == own { limit = $4 + soon }
            $1 == name && $3 == "RUNNING" && $4 ~ /^[0-9]+$/ { id = $2; end = $4 }
            END { if (id && end <= limit) print id }' <<<"$queue")
        [[ -n $id ]] && (($(restarts "$each") < max_restarts)) && resubmit "$each" && retiring+=("$id")
    done
}

# The next trainer waits for this one, and holds no GPU while a service is still queued.
queue_next_trainer() {
    local each id after=singleton
    look || queue=""
    [[ -n $(ids trainer) ]] && return
    may_restart trainer || return
    for each in "${services[@]}"; do
        for id in $(ids "$each" PENDING); do after+=",after:$id"; done
    done
    resubmit trainer --dependency="$after"
}

serve() {
    start "$@"
    while running; do
        if look_if_due && [[ -z $ended && -z $(ids trainer) ]]; then
            say "There is no trainer any more."
            ended=1
            kill -TERM "$child"
        fi
        nap
    done
    wait "$child"
    local code=$?
    if ((code == INCURABLE)); then
        say "Ending the run, after an error that a restart cannot cure. See ${log##*/}."
        release
    fi
    return "$code"
}

train() {
    local code=75 given_up=""
    # A wait in the queue is no outage, so the trainer starts only when its services have.
    while [[ -z $ended$warned$given_up ]] && ! learners_lost && { [[ -z $child ]] || running; }; do
        if look_if_due && [[ -z $ended ]]; then
            replace_services || given_up=1
            [[ -z $child$given_up ]] && services_run && start "$@" && start_learners "${@:3}"
        fi
        nap
    done
    [[ -z $ended ]] && learners_lost && say "The learner's other nodes have ended. See learner.log."
    if running; then
        kill -USR1 "$child"
        if [[ -n $warned && -z $ended$given_up ]]; then
            say "The time limit is near, so the trainer saves."
            # Now, in case saving takes all the time that is left.
            replace_expiring_services
            queue_next_trainer || given_up=1
        fi
    fi
    while running; do nap; done
    [[ -n $child ]] && { wait "$child"; code=$?; }
    ((${#retiring[@]})) && scancel "${retiring[@]}"

    if [[ -n $ended ]]; then
        say "Ended by Slurm. Unless a trainer job is queued, the services will follow."
    elif ((code == 0)); then
        say "The run has ended."
        release
    elif ((code == INCURABLE)); then
        say "Ending the run, after an error that a restart cannot cure. See ${log##*/}."
        release
    elif [[ -n $given_up ]] || ! queue_next_trainer; then
        release
    fi
    return "$code"
}
