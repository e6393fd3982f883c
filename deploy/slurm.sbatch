#!/bin/bash
# Runs a workflow on a Dask cluster that lasts as long as this job: a scheduler on the first node,
# and a worker for each GPU of each node. docs/clusters.md explains it.
#
#   export DASK_CONFIG=~/.distgpu-tls/dask.yaml
#   sbatch --nodes=4 --gpus-per-node=8 deploy/slurm.sbatch products.yaml [--set KEY=VALUE ...]
#
#SBATCH --job-name=distgpu
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --no-kill
set -euo pipefail

fail() {
    echo "Error: $*" >&2
    exit 1
}

# Runs on each node, as does the next. dask-cuda starts a worker for each GPU that is listed here.
count_workers() {
    if [[ ${DASK_DISTGPU__BACKEND:-} == cpu ]]; then
        echo 1
    else
        local gpus
        IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"
        echo "${#gpus[@]}"
    fi
}

start_workers() {
    # Dask reads a container's memory limit, but not that of a job's own control group.
    local megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK))}
    local limit=auto
    if ((megabytes)); then
        limit=$((megabytes / $(count_workers)))MiB
    fi
    if [[ ${DASK_DISTGPU__BACKEND:-} == cpu ]]; then
        exec dask worker --nthreads "$SLURM_CPUS_PER_TASK" --memory-limit "$limit" "$@"
    fi
    exec dask cuda worker --memory-limit "$limit" "$@"
}

# The job goes on when a node is lost, so its other tasks must too.
on_each_node() {
    srun --export=ALL --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
        --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        --no-kill --kill-on-bad-exit=0 --wait=0 \
        bash -c "$(declare -f count_workers start_workers); \"\$@\"" bash "$@"
}

# Workers end with their scheduler. SLURM ends any that take longer than this.
stop_cluster() {
    rm -r "$folder"
    kill "$scheduler" 2>/dev/null || true
    for _ in {1..30}; do
        [[ $(jobs -pr) ]] || break
        sleep 0.5
    done
}

(($#)) || fail "name a workflow, as in: sbatch deploy/slurm.sbatch products.yaml"
[[ -r $1 ]] || fail "cannot read the workflow $1."
[[ -r ${DASK_CONFIG:-} ]] ||
    fail "run deploy/make-certificates, and export DASK_CONFIG as it says, before sbatch."
command -v distgpu >/dev/null || fail "activate the environment that has distgpu before sbatch."

# Other users of a node can reach its loopback, so the HTTP ports that Dask insists on serve nothing.
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
export DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES='[]' DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'
ports=(--protocol tls --no-dashboard --dashboard-address 127.0.0.1:0)
if [[ ${DISTGPU_INTERFACE:-} ]]; then
    ports+=(--interface "$DISTGPU_INTERFACE")
fi

workers=0
counts=$(on_each_node count_workers)
for count in $counts; do
    ((count)) || fail "a node has no GPU. Give sbatch --gpus-per-node, or choose the CPU with" \
        "DASK_DISTGPU__BACKEND=cpu."
    workers=$((workers + count))
done
if [[ ${DASK_DISTGPU__BACKEND:-} != cpu ]]; then
    export DASK_DISTGPU__BACKEND=gpu # so that a worker whose GPU is gone is a fault
fi

log=$PWD/slurm-$SLURM_JOB_ID.dask.log
echo "The log of the scheduler and the workers is $log"
folder=$(mktemp -d)
dask scheduler "${ports[@]}" --port 0 --scheduler-file "$folder/scheduler.json" >>"$log" 2>&1 &
scheduler=$!
trap stop_cluster EXIT
trap 'exit 143' TERM

address=
until [[ $address ]]; do
    kill -0 "$scheduler" 2>/dev/null || fail "the scheduler did not start. Read its log."
    sleep 0.5
    if [[ -e $folder/scheduler.json ]]; then
        address=$(sed -n '/"address": /{s/.*"\(tls:[^"]*\)".*/\1/p;q;}' "$folder/scheduler.json")
    fi
done

{
    on_each_node start_workers "${ports[@]}" "$address" >>"$log" 2>&1 || true
    if [[ -d $folder ]]; then
        # The job is not stopping yet, and without its scheduler it waits no longer for a worker.
        kill "$scheduler"
        fail "every worker has ended. Read their log."
    fi
} &

distgpu doctor --scheduler "$address" --workers "$workers"
distgpu run "$@" --scheduler "$address"
