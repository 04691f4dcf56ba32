#!/usr/bin/env bash
# Runs this checkout on every worker of a Cloud TPU slice. docs/launching.md is the manual.
# macOS has bash 3.2, where `set -u` takes an empty array for a mistake.
set -eo pipefail

usage() {
  cat <<'END'
Usage: ./launch_tpu.sh COMMAND SLICE --zone=ZONE [OPTION ...] [-- FLAG_OF_RL_LM ...]

  start   Create or reuse the slice, install this checkout, and start rl_lm.main, detached.
  resume  The same, with the code, options and flags of the last start.
  create  Only create the slice.
  logs    Follow the log of --worker=N (default 0) to the run's end, and exit with its status.
  status  Show the state of the slice and of the run on each worker.
  stop    Make the run save and end. The slice stays.
  delete  Delete the slice and all that is on its disks.

For any command:
  --zone=ZONE  --project=ID  --internal-ip
  --dry-run           Print the gcloud commands, and run none.
For start, resume and create:
  --replace           Delete the request of a slice that was preempted, and make a new one.
  --type=TYPE         Such as v5litepod-16. Needed unless the slice exists.
  --spot              Cheaper, and may be preempted at any time.
  --runtime=VERSION   The TPU image. By default it follows from the type.
  --create-flag=FLAG  For `queued-resources create`, such as --reserved. Repeatable.
For start:
  --pip=PACKAGE       Also install this. Repeatable.
  --env=NAME=VALUE    Set this on the workers. Repeatable.
END
}

# What the workers run. `on` sends a function's text, so nothing needs to be there beforehand.

worker_status() {
  if ! flock -sn lock true; then
    echo "$HOSTNAME: running"
  elif [[ -s status ]]; then
    echo "$HOSTNAME: ended with status $(cat status)"
  else
    echo "$HOSTNAME: not running"
  fi
}

worker_install() {
  # Each snapshot has a folder of its own, so that no file lingers and none is overwritten.
  code=code-$(cksum <code.tar.gz | tr " " -)
  mkdir -p "$code"
  tar -xzf code.tar.gz -C "$code"
  ln -sfn "$code" code
  # shellcheck source=/dev/null
  source ./environment
  # uv fetches a Python if the image has none that is new enough.
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --target tools uv
  cd "$code"
  ../tools/bin/uv venv --quiet --allow-existing --python ">=3.11,<3.13" .venv
  ../tools/bin/uv pip install --quiet --python .venv --editable . "jax[tpu]" "$@"
}

worker_start() {
  exec 9>>lock # Held for as long as the run lasts. gcloud repeats a command if ssh drops.
  flock -w 1 9 || { echo "$HOSTNAME: already running" && return; }
  : >status && : >trainer
  echo "Starting at $(date -u)" >>log
  # shellcheck source=/dev/null
  source ./environment
  PYTHONUNBUFFERED=1 setsid nohup bash -c \
    "(echo \$BASHPID >trainer; cd -P code && exec \"\$@\"); echo \$? >status; flock -u 9" \
    rl_lm "$@" </dev/null >>log 2>&1 &
  echo $! >pid
}

worker_logs() {
  [[ -e log ]] || { echo "$HOSTNAME: nothing has been started" >&2 && exit 1; }
  if flock -sn lock true; then tail -n 100 log; else tail -n 100 -f --pid="$(cat pid)" log; fi
  [[ -s status ]] || exit 1
  exit "$(cat status)"
}

worker_stop() {
  flock -sn lock true || kill -TERM "$(cat trainer)" || true
  flock -sw 900 lock true || { echo "$HOSTNAME: still running after 15 minutes" >&2 && exit 1; }
}

worker_mark() {
  marker=${1/#\~/$HOME}
  case $2 in
    write) mkdir -p "${marker%/*}" && touch "$marker" ;;
    read) [[ -e $marker ]] ;;
    remove) rm -f "$marker" ;;
  esac
}

# Talking to gcloud.

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*" && exit 2; }

# Prints words so that a shell reads them back. In bash 3.2, `printf %q` misses a leading ~.
quote() {
  local word gap='' mark="'" escaped="'\"'\"'"
  for word; do
    [[ $word =~ ^[[:alnum:]_./:=,@+-]+$ ]] || word=$mark${word//$mark/$escaped}$mark
    printf '%s%s' "$gap" "$word"
    gap=' '
  done
}

tpus() {
  set -- gcloud compute tpus "$@" "--zone=$zone" ${project:+"--project=$project"}
  if [[ $dry_run ]]; then quote "$@" && echo; else "$@"; fi
}

# on WORKERS FUNCTION ARGUMENT...
on() {
  local script="set -e; mkdir -p -m 700 ~/$REMOTE; cd ~/$REMOTE"$'\n'
  script+=$(declare -f "$2")$'\n'$(quote "${@:2}")
  tpus tpu-vm ssh "$name" "--worker=$1" "${connect[@]}" "--command=$script"
}

# Unlike `describe`, `list` tells a slice that is absent from a call that failed.
state_of() {
  tpus "$1" list "--format=value(name.basename(),$2)" |
    awk -v name="$name" '$1 == name { state = $2 } END { print (state ? state : "NONE") }'
}

# Sets $state to MACHINES/REQUEST, such as READY/ACTIVE. A dry run assumes the argument.
look() {
  local last=$state machines request
  [[ -z $dry_run ]] || { state=$1 && return; }
  machines=$(state_of tpu-vm state)
  request=$(state_of queued-resources state.state)
  state=$machines/$request
  [[ $state == "$last" ]] || say "$name in $zone: machines $machines, request $request"
}

# The slice.

request_slice() {
  look "NONE/$([[ $replace ]] && echo SUSPENDED || echo NONE)"
  while [[ $state == */SUSPENDING || $state == */DELETING || $state == PREEMPTED/ACTIVE ]]; do
    sleep 30
    look
  done
  case $state in
    NONE/NONE) ;;
    */SUSPENDED | */FAILED)
      [[ $replace ]] || die "$name was preempted or has failed, and its request must be deleted" \
        "before it can be made again. Add --replace to do that."
      ;;
    *) say "Reusing $name as it is." && return ;;
  esac
  case $type in
    '') die "Creating $name needs a type. Pass --type=v5litepod-16, or another." ;;
    v4-*) : "${runtime:=tpu-ubuntu2204-base}" ;;
    v5litepod-*) : "${runtime:=v2-alpha-tpuv5-lite}" ;;
    v5p-*) : "${runtime:=v2-alpha-tpuv5}" ;;
    v6e-*) : "${runtime:=v2-alpha-tpuv6e}" ;;
    *) [[ $runtime ]] || die "$type is not v4-N, v5litepod-N, v5p-N or v6e-N. Pass --runtime." ;;
  esac
  # Without --force, this cannot delete a request that still has machines.
  [[ $state == NONE/NONE ]] || tpus queued-resources delete "$name" --quiet
  tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$type" \
    "--runtime-version=$runtime" "${create[@]}"
}

await_slice() {
  while true; do
    look READY/ACTIVE
    case $state in
      READY/ACTIVE | READY/NONE) return ;;
      */SUSPEND* | */FAILED) die "$name was preempted or has failed. Try again with --replace." ;;
      NONE/NONE | */DELETING) die "$name has been deleted." ;;
      STOPPED/* | PREEMPTED/NONE | TERMINATED/NONE)
        die "$name is not running. Start it with gcloud, or delete it." ;;
    esac
    sleep 30
  done
}

# The run.

is_secret() {
  case ${1##*/} in
    .env | .env.* | *.env | .envrc | .netrc | .pypirc | .git-credentials | .boto) ;;
    *.pem | *.key | *.p12 | token | credentials | *credentials*.json | *secret*.json) ;;
    secrets.toml | secrets.y*ml) ;;
    *) [[ ! -L $1 ]] && grep -qE -e '-----BEGIN [A-Z ]*PRIVATE KEY' "$1" ;;
  esac
}

# Sets $files to what git tracks or would add, as it is on disk, less what looks secret.
choose_files() {
  local file
  git -C "$root" ls-files --error-unmatch setup.py >/dev/null ||
    die "$root is not a git checkout of rl_lm, and git decides which files are sent. Clone it."
  while IFS= read -r -d '' file; do
    if [[ ! -L $root/$file && -d $root/$file ]]; then
      say "Not sending $file, which is another repository."
    elif [[ -L $root/$file || -e $root/$file ]]; then
      if is_secret "$root/$file"; then say "Not sending $file, which looks secret."; else
        files+=("./$file")
      fi
    fi
  done < <(git -C "$root" ls-files -z --cached --others --exclude-standard)
}

# Finds the mistakes that would otherwise show only once the slice is paid for.
check_flags() {
  local flag last='' part parts sent
  sent=$(printf '\n%s/' "${files[@]}")
  for flag in "${flags[@]}"; do
    [[ $last != --workdir ]] || flag=--workdir=$flag
    last=$flag
    [[ $flag != --workdir=* ]] || { workdir=${flag#*=} && continue; }
    IFS='=,:' read -r -a parts <<<"$flag"
    for part in "${parts[@]/#\~/$HOME}"; do
      [[ $part == *[./][[:alnum:]]* && (-e $part || -e $root/$part) ]] || continue
      part=${part#./}
      [[ $sent != *$'\n'"./${part%/}/"* ]] || continue
      [[ $part == /* ]] || die "$part would not reach the workers. Name it from $root," \
        "and put it where git does not ignore it."
      say "warning: $part is not sent, so the workers must have it. A relative path is sent."
    done
  done
  case $workdir in
    gs://?*) ;;
    /* | \~/*) say "warning: $workdir vanishes with the slice, when that is preempted or" \
      "deleted, unless it is on a network disk. A gs:// workdir is safe." ;;
    *) die "Name a workdir that outlives the slice: -- --workdir=gs://BUCKET/RUN, or the full" \
      "path of a folder on a disk that all workers mount." ;;
  esac
}

check_shared() {
  local marker=$workdir/.launch-$$-$RANDOM shared=yes
  [[ $workdir != gs://* ]] || return 0
  on 0 worker_mark "$marker" write || die "The workers cannot write in $workdir."
  on all worker_mark "$marker" read || shared=
  on 0 worker_mark "$marker" remove
  [[ $shared ]] || die "The workers do not share $workdir. Use gs://BUCKET/RUN, or mount one" \
    "disk there on all of them. $name is still there, and is billed until you delete it."
}

check_idle() {
  [[ $state == READY/* ]] || return 0
  [[ -z $dry_run ]] || { on all worker_status && return; }
  local workers
  workers=$(on all worker_status)
  [[ $workers != *": running"* ]] || die "$name already has a run. Stop it, or wait for it."
}

# Keeps a second start on this machine from racing this one, which may wait for hours.
take_turn() {
  (umask 077 && mkdir -p "$saved")
  local other
  if other=$(readlink "$saved/starting") && ! kill -0 "$other" 2>/dev/null; then
    rm "$saved/starting"
  fi
  ln -s $$ "$saved/starting" 2>/dev/null || die "Process $other is already starting $name."
  trap 'rm -f "$saved/starting"' EXIT
}

# Keeps all that `resume` needs, so that later edits to the checkout do not change the run.
save() {
  printf '%s\0' "${files[@]}" |
    COPYFILE_DISABLE=1 tar --no-xattrs -czf "$saved/code.partial" -C "$root" --null -T -
  mv "$saved/code.partial" "$saved/code.tar.gz"
  # With this date, a new slice gets the same versions of the libraries as the first.
  quote export "UV_EXCLUDE_NEWER=$(date -u +%Y-%m-%dT%H:%M:%SZ)" "${env[@]}" >"$saved/environment"
  printf 'type=%s runtime=%s create=(%s)\n' \
    "$(quote "$type")" "$(quote "$runtime")" "$(quote "${create[@]}")" >"$saved/slice"
  printf 'workdir=%s pip=(%s) flags=(%s)\n' \
    "$(quote "$workdir")" "$(quote "${pip[@]}")" "$(quote "${flags[@]}")" >"$saved/run"
}

launch() {
  [[ $dry_run ]] || take_turn
  request_slice
  check_idle # Before `save`, so that a refused start leaves the running one resumable.
  [[ $dry_run || $command == resume ]] || save
  await_slice
  check_idle
  check_shared
  tpus tpu-vm scp "$saved/code.tar.gz" "$saved/environment" "$name:$REMOTE/" --worker=all \
    "${connect[@]}"
  on all worker_install "${pip[@]}"
  on all worker_start .venv/bin/python -m rl_lm.main --distributed "${flags[@]}"
  [[ $dry_run ]] ||
    say "Started. To follow it: $(quote "$0" logs "$name" "--zone=$zone" \
      ${project:+"--project=$project"} "${connect[@]}")"
}

# The command line.

only_for() { [[ " $* " == *" $command "* ]] || die "${option%%=*} is only for: $*."; }

REMOTE=rl_lm_launch
root=$(cd "$(dirname "$0")" && pwd)
command='' name='' zone=$CLOUDSDK_COMPUTE_ZONE project=$CLOUDSDK_CORE_PROJECT dry_run='' replace=''
type='' runtime='' worker=0 workdir='' state=''
connect=() create=() pip=() env=() flags=() files=()
[[ $# -gt 0 ]] || { usage >&2 && exit 2; }
while [[ $# -gt 0 ]]; do
  option=$1 value=${1#*=}
  shift
  case $option in
    -h | --help) usage && exit ;;
    --dry-run) dry_run=yes ;;
    --zone=*) zone=$value ;;
    --project=*) project=$value ;;
    --internal-ip) connect=(--internal-ip) ;;
    --worker=*) only_for logs && worker=$value ;;
    --replace) only_for start resume create && replace=yes ;;
    --type=*) only_for start resume create && type=$value ;;
    --spot) only_for start resume create && create+=(--spot) ;;
    --runtime=*) only_for start resume create && runtime=$value ;;
    --create-flag=*) only_for start resume create && create+=("$value") ;;
    --pip=*) only_for start && pip+=("$value") ;;
    --env=*)
      [[ $value =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] || die "--env takes NAME=VALUE."
      only_for start && env+=("$value")
      ;;
    --) only_for start && flags=("$@") && break ;;
    -*) die "There is no option $option. Values follow =, and rl_lm's own flags follow --." ;;
    *)
      [[ -z $name ]] || die "$option is one word too many. Options look like --zone=ZONE."
      if [[ $command ]]; then name=$option; else command=$option; fi
      ;;
  esac
done
[[ " start resume create logs status stop delete " == *" $command "* ]] ||
  die "There is no command '$command'. --help lists them."
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || die "Name the slice, in lower-case letters, digits and dashes."
[[ $zone =~ ^[a-z0-9-]+$ ]] || die "Pass --zone=ZONE, or set CLOUDSDK_COMPUTE_ZONE."
[[ $dry_run ]] || command -v gcloud >/dev/null || die "Install gcloud, the Google Cloud CLI."
saved=${XDG_STATE_HOME:-$HOME/.local/state}/rl_lm/${project:-default}/$zone/$name

case $command in
  start)
    choose_files
    check_flags
    launch
    ;;
  resume)
    [[ -e $saved/run ]] || die "$saved holds no earlier start. Use start with the same flags."
    [[ $type || -z $runtime${create[*]} ]] || die "To change the slice, also pass --type."
    # shellcheck source=/dev/null
    source "$saved/run" && { [[ $type ]] || source "$saved/slice"; }
    launch
    ;;
  create)
    request_slice
    await_slice
    ;;
  logs) on "$worker" worker_logs ;;
  stop) on all worker_stop ;;
  status)
    look READY/ACTIVE 2>&1
    case $state in
      READY/*) on all worker_status ;;
      */SUSPEND* | PREEMPTED/ACTIVE) echo "It was preempted. Go on with: resume --replace" ;;
    esac
    ;;
  delete)
    look READY/ACTIVE
    case $state in
      NONE/NONE) die "There is no $name to delete in $zone." ;;
      */NONE) tpus tpu-vm delete "$name" --quiet ;;
      *) tpus queued-resources delete "$name" --force --quiet ;;
    esac
    ;;
esac
