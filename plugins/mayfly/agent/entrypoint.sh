# The main container's first process, run by Mayfly's static shell so that it needs nothing from the image.
# It signals the sidecar through files, and stays until the sidecar has stored what the script left.
# Every variable starts with MAYFLY_, a prefix that jobs may not use, so none can overwrite a variable of the script.
export MAYFLY_RANK_ROOT=${MAYFLY_RANK_ROOT:-/mayfly}
MAYFLY_CONTROL=$MAYFLY_RANK_ROOT/control
MAYFLY_PROBES=$MAYFLY_CONTROL/probes
MAYFLY_GPU_PROBE=
MAYFLY_KILLED=
MAYFLY_STOPPED=no
MAYFLY_TERMINATED=no
trap 'MAYFLY_TERMINATED=yes; true >$MAYFLY_CONTROL/terminated' TERM INT

# On Kubernetes rank 0 is a pod of its own, and the others come from an Indexed Job.
export NODE_RANK=${MAYFLY_RANK:-$((${JOB_COMPLETION_INDEX:--1} + 1))}
export PET_NODE_RANK=$NODE_RANK
# GKE would number a TPU slice's hosts by the Job alone, which lacks rank 0.
[ -z "$MAYFLY_TPU_HOSTS" ] || export TPU_WORKER_HOSTNAMES=$MAYFLY_TPU_HOSTS TPU_WORKER_ID=$NODE_RANK
# GKE mounts the GPU's driver here, where only some images look.
if [ -d /usr/local/nvidia/lib64 ]; then
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
fi
# pip installs commands here when the script does not run as root.
[ "$HOME" != $MAYFLY_RANK_ROOT/home ] || export PATH=$HOME/.local/bin:$PATH

tool() { $MAYFLY_RANK_ROOT/tools/busybox "$@"; }

write() {
  echo "$2" >"$MAYFLY_CONTROL/$1.draft" && tool mv "$MAYFLY_CONTROL/$1.draft" "$MAYFLY_CONTROL/$1"
}

# The control folder is in memory. If it is full anyway, this frees reserved space and tries again.
signal() {
  write "$@" || { tool rm -f $MAYFLY_CONTROL/reserve-1 && write "$@"; }
}

# Lists the processes that write to the results, with their open flags, and then all live processes.
# The sidecar cannot see this container's processes itself.
open_files() {
  tool ls -ln /proc/[0-9]*/fd 2>/dev/null |
    tool grep -e '^/proc/' -e "^l.w.* -> $MAYFLY_RANK_ROOT/results/\(checkpoints\|artifacts\)/" |
    tool awk -F/ '/^\/proc\// { pid = $3; next } {
      count = split(substr($0, 1, index($0, " -> ") - 1), words, " "); info = "/proc/" pid "/fdinfo/" words[count]
      while ((getline line < info) > 0) if (split(line, pair, ":[ \t]*") == 2 && pair[1] == "flags") print pid, pair[2], $0
      close(info) }'
  tool ls -ln /proc/[0-9]*/exe 2>/dev/null
}

# Starts probes.sh for each new question of the sidecar. It is not waited for, since `nvidia-smi` can hang.
start_probes() {
  for MAYFLY_KIND in gpus stacks; do
    [ -e $MAYFLY_PROBES/ask-$MAYFLY_KIND ] || continue
    tool mv $MAYFLY_PROBES/ask-$MAYFLY_KIND $MAYFLY_PROBES/asked-$MAYFLY_KIND 2>/dev/null || continue
    $MAYFLY_RANK_ROOT/tools/busybox setsid \
      $MAYFLY_RANK_ROOT/tools/busybox sh $MAYFLY_RANK_ROOT/code/mayfly/agent/probes.sh $MAYFLY_KIND 3>&- 4>&- &
    [ $MAYFLY_KIND != gpus ] || MAYFLY_GPU_PROBE=$!
  done
}

# Waits up to $1 seconds for the sidecar to ask for the open files, and answers.
# The request is a single byte on a pipe, because a timeout or a signal could cut a longer line in two.
answer_for() {
  if read -r -t "$1" MAYFLY_QUESTION <&3 && read -r MAYFLY_QUESTION <$MAYFLY_CONTROL/question; then
    write open-files "$MAYFLY_QUESTION
$(open_files)"
  fi
}

# $1 is a process group to leave out, if any.
descendants() {
  tool ps -o pid,ppid,pgid | tool awk -v top=$$ -v script="$MAYFLY_SCRIPT" -v but="${1:--1}" '
    { parent[$1] = $2; group[$1] = $3 } END {
    for (pid in parent) if (group[pid] != but) for (up = pid; up in parent; up = parent[up])
      if (up == script || parent[up] == top) { print pid; break } }'
}

# Signals all the script's processes, including torchrun's workers, which leave its process group.
# As PID 1, `kill -1` reaches exactly this container's other processes.
# Otherwise this shell's parent has let it adopt orphans. Fails if there was no process to signal.
signal_others() {
  if [ $$ = 1 ]; then kill "$1" -1; return; fi
  MAYFLY_NOBODY=1
  for MAYFLY_PID in $(descendants); do kill "$1" "$MAYFLY_PID" && MAYFLY_NOBODY=0; done
  return $MAYFLY_NOBODY
} 2>/dev/null

# A probe of the GPUs does not count, since a hanging `nvidia-smi` may not even end on SIGKILL.
others_are_left() {
  if [ ! -e $MAYFLY_PROBES/answer-gpus.draft ]; then signal_others -0; return; fi
  for MAYFLY_PID in $(descendants $MAYFLY_GPU_PROBE); do kill -0 "$MAYFLY_PID" && return; done
  return 1
} 2>/dev/null

note_as_killed() {
  MAYFLY_KILLED="$MAYFLY_KILLED$1
"
}

end_all_others() {
  signal_others -TERM
  MAYFLY_DEADLINE=$(($(tool date +%s) + $1))
  while others_are_left && [ "$(tool date +%s)" -lt $MAYFLY_DEADLINE ]; do answer_for 0.1; done
  if others_are_left; then note_as_killed "$(open_files)"; fi
  signal_others -KILL
}

# What the script left running could change files while they upload. A `tee` or a `gzip` gets a moment to finish.
end_what_is_left() {
  MAYFLY_DEADLINE=$(($(tool date +%s) + 3))
  while others_are_left; do
    MAYFLY_LEFT=$(open_files)
    if ! echo "$MAYFLY_LEFT" | tool grep -q '^[0-9]' || [ "$(tool date +%s)" -ge $MAYFLY_DEADLINE ]; then
      note_as_killed "$MAYFLY_LEFT"
      end_all_others 5
      return
    fi
    answer_for 0.1
  done
}

# The sidecar cannot see this container's /tmp or home. So a link that leads out of the results becomes a copy.
# Hidden entries are skipped: they belong to the sidecar, and `find` would fail if it removed one meanwhile.
copy_linked_files() {
  set -- $MAYFLY_RANK_ROOT/results/*
  [ -e "$1" ] || [ -L "$1" ] || return 0
  tool find "$@" -type l -exec $MAYFLY_RANK_ROOT/tools/busybox sh -c '
    tool() { $MAYFLY_RANK_ROOT/tools/busybox "$@"; }
    for link; do
      [ -f "$link" ] || [ -d "$link" ] || continue
      target=$(tool realpath "$link")
      # The sidecar follows such a link by itself, and would take a new one for a save.
      case $link:$target:$(tool readlink "$link") in
        $MAYFLY_RANK_ROOT/results/checkpoints/*:$MAYFLY_RANK_ROOT/results/checkpoints/*:[!/]* | \
          $MAYFLY_RANK_ROOT/results/checkpoints/*:$MAYFLY_RANK_ROOT/results/checkpoints/*:$MAYFLY_RANK_ROOT/results/*) continue ;;
      esac
      case $target in
        / | $MAYFLY_RANK_ROOT | $MAYFLY_RANK_ROOT/results | $MAYFLY_RANK_ROOT/results/*) tool ln -sfn "$target" "$link" ;;
        *) { tool rm "$link" && tool cp -RL "$target" "$link"; } || echo "could not copy $target to $link" ;;
      esac
    done' sh {} + 2>&1
}

# Reports the exit code and waits to be released. If it cannot report, it exits, and the kubelet tells the sidecar.
finish() {
  tool rm -f $MAYFLY_CONTROL/reserve-*
  [ -z "$MAYFLY_KILLED" ] || write killed "$MAYFLY_KILLED" || exit 1
  MAYFLY_STAGE=$(tool cat $MAYFLY_CONTROL/step)
  write exit "$1 ${MAYFLY_STAGE:-run} $MAYFLY_STOPPED" && write linked "$(copy_linked_files)" || exit 1
  until [ -e $MAYFLY_CONTROL/release ]; do start_probes && tool sleep 0.1; done
  exit "$1"
}

echo run >$MAYFLY_CONTROL/step
tool mkfifo $MAYFLY_CONTROL/code
tool head -c 524288 /dev/zero | tool tee $MAYFLY_CONTROL/reserve-1 >$MAYFLY_CONTROL/reserve-2
until [ -e $MAYFLY_CONTROL/go ]; do
  if [ -e $MAYFLY_CONTROL/release ] || [ $MAYFLY_TERMINATED = yes ]; then MAYFLY_STOPPED=yes && finish 143; fi
  start_probes
  tool sleep 0.1
done

# Started with `&`, the script would ignore SIGINT and SIGQUIT, which no shell can undo.
# The second setsid forks instead, and leaves the signals alone.
exec 4<>$MAYFLY_CONTROL/code
MAYFLY_SCRIPT=$(tool setsid $MAYFLY_RANK_ROOT/tools/busybox setsid \
  $MAYFLY_RANK_ROOT/tools/busybox sh $MAYFLY_RANK_ROOT/code/mayfly/agent/steps.sh)
exec 3<>$MAYFLY_CONTROL/pipes/ask
while kill -0 $MAYFLY_SCRIPT 2>/dev/null; do
  if [ -e $MAYFLY_CONTROL/stop ] || [ $MAYFLY_TERMINATED = yes ]; then
    MAYFLY_STOPPED=yes
    signal stopping "$(open_files)"
    MAYFLY_GRACE=$(tool cat $MAYFLY_CONTROL/stop 2>/dev/null)
    end_all_others "${MAYFLY_GRACE:-${MAYFLY_SPOT_GRACE:-$MAYFLY_STOP_GRACE}}"
    break
  fi
  start_probes
  answer_for 0.1
done
# A fallback exit code. It is read only if steps.sh wrote none, because the stop or the script killed it.
if [ $MAYFLY_STOPPED = yes ]; then echo 143; else echo 137; fi >&4
read -r MAYFLY_CODE <&4
signal over
end_what_is_left
finish $MAYFLY_CODE
