#!/bin/bash
#SBATCH --job-name=stokehold
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#
# One run on a Slurm cluster. This job holds Redis and the runner, and needs no GPU. It submits the workers as
# jobs of their own, which join the run when they start, and may be preempted at any time.
#
#   WORKERS=8 WORKER_OPTIONS='--partition=preemptible --gpus=1' \
#       sbatch examples/slurm.sh fleet.toml mini docs/ -o vectors/
#
# The arguments are a fleet file, one of its models, and then those of `stokehold run`.
# Each worker asks for WORKER_CPUS cores (8) and WORKER_MEMORY (64G).
# If this job itself ends early, the same command resumes.
set -euo pipefail

export FLEET=$1 MODEL=$2
shift 2
host=$SLURMD_NODENAME
port=${REDIS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
# The workers' jobs inherit this. On a command line, other users could read the password.
export STOKEHOLD_REDIS_URL=redis://:$password@$host:$port/0

stop() {
    if [[ -n ${workers:-} ]]; then scancel "$workers" || true; fi
    kill "$redis" 2>/dev/null || true
}

# The output is the run's record, so this Redis keeps nothing on disk.
# It listens on every address unless REDIS_BIND names some: on the node itself, its name may mean 127.0.1.1.
redis-server - <<END &
bind ${REDIS_BIND:-0.0.0.0}
port $port
requirepass $password
save ""
maxmemory $((${SLURM_MEM_PER_NODE:-8192} / 2))mb
maxmemory-policy noeviction
loglevel warning
END
redis=$!
trap stop EXIT

# --requeue puts a preempted worker back in Slurm's queue. The rows that it held go to the others.
read -ra options <<<"${WORKER_OPTIONS:---gpus=1}"
workers=$(sbatch --parsable --job-name=stokehold-worker --array="1-${WORKERS:-4}" --requeue \
    --cpus-per-task="${WORKER_CPUS:-8}" --mem="${WORKER_MEMORY:-64G}" "${options[@]}" \
    --wrap 'exec stokehold worker "$FLEET" --model "$MODEL"')
workers=${workers%%;*} # a cluster's name may follow the job's id

echo "waiting for the first worker of job $workers"
until [[ $(stokehold status --json 2>/dev/null) == *'"state": "ready"'* ]]; do
    if ! kill -0 "$redis" 2>/dev/null; then
        echo "Redis did not start; if port $port is taken, set REDIS_PORT" >&2
        exit 1
    fi
    if [[ -z $(squeue --noheader --jobs="$workers") ]]; then
        echo "every worker has ended: see slurm-${workers}_*.out" >&2
        exit 1
    fi
    sleep 5
done

stokehold run "$@" --model "$MODEL"
