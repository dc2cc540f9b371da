# The main container's first process, run by Mayfly's static shell so that it needs nothing from the image.
# It signals the sidecar through files, and stays until the sidecar has stored what the script left.
# Every variable starts with MAYFLY_, as no job's may: setting one of the same name would change the script's.
MAYFLY_CONTROL=/mayfly/control
MAYFLY_STOPPED=no
MAYFLY_TERMINATED=no
trap 'MAYFLY_TERMINATED=yes; : >$MAYFLY_CONTROL/terminated' TERM INT

# Rank 0 is a pod of its own; the others come from an Indexed Job.
export NODE_RANK=$((${JOB_COMPLETION_INDEX:--1} + 1))
export PET_NODE_RANK=$NODE_RANK
# GKE would number a TPU slice's hosts by the Job alone, which lacks rank 0.
[ -z "$MAYFLY_TPU_HOSTS" ] || export TPU_WORKER_HOSTNAMES=$MAYFLY_TPU_HOSTS TPU_WORKER_ID=$NODE_RANK
# GKE mounts the GPU's driver here, where only some images look.
if [ -d /usr/local/nvidia/lib64 ]; then
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
fi

tool() { /mayfly/tools/busybox "$@"; }

signal() {
  echo "$2" >"$MAYFLY_CONTROL/$1.draft"
  tool mv "$MAYFLY_CONTROL/$1.draft" "$MAYFLY_CONTROL/$1"
}

run_steps() {
  if command -v bash >/dev/null; then set -- bash; else set -- /mayfly/tools/busybox sh; fi
  for MAYFLY_STEP in setup run; do
    [ -e /mayfly/scripts/$MAYFLY_STEP ] || continue
    echo $MAYFLY_STEP >$MAYFLY_CONTROL/step
    "$@" -e -o pipefail /mayfly/scripts/$MAYFLY_STEP || return
  done
}

# Who writes to a checkpoint, and then who is alive. The sidecar cannot see this container's processes.
open_files() {
  tool ls -ln /proc/[0-9]*/fd 2>/dev/null | tool grep -e '^/proc/' -e '^l.w.* -> /mayfly/results/checkpoints/'
  tool ls -ln /proc/[0-9]*/exe 2>/dev/null
}

# Waits that long, unless the sidecar asks.
answer_for() {
  if read -r -t "$1" MAYFLY_QUESTION <&3; then signal open-files "$MAYFLY_QUESTION
$(open_files)"; fi
}

# torchrun's workers leave its process group. As PID 1, `kill -1` means exactly this container's other processes.
end_all_others() {
  if [ $$ = 1 ]; then MAYFLY_OTHERS=-1; else MAYFLY_OTHERS=$MAYFLY_SCRIPT; fi
  kill -TERM $MAYFLY_OTHERS 2>/dev/null
  MAYFLY_DEADLINE=$(($(tool date +%s) + $1))
  while kill -0 $MAYFLY_OTHERS 2>/dev/null && [ "$(tool date +%s)" -lt $MAYFLY_DEADLINE ]; do answer_for 0.1; done
  kill -KILL $MAYFLY_OTHERS 2>/dev/null
}

# The sidecar cannot see this container's /tmp or home. So a link that leads out of the results becomes a copy.
copy_linked_files() {
  tool find /mayfly/results -type l -exec /mayfly/tools/busybox sh -c '
    tool() { /mayfly/tools/busybox "$@"; }
    for link; do
      [ -f "$link" ] || [ -d "$link" ] || continue
      target=$(tool realpath "$link")
      case $target in
        / | /mayfly | /mayfly/results | /mayfly/results/*) tool ln -sfn "$target" "$link" ;;
        *) { tool rm "$link" && tool cp -RL "$target" "$link"; } || echo "could not copy $target to $link" ;;
      esac
    done' sh {} + 2>&1
}

finish() {
  signal exit "$1 $(tool cat $MAYFLY_CONTROL/step) $MAYFLY_STOPPED"
  signal linked "$(copy_linked_files)"
  until [ -e $MAYFLY_CONTROL/release ]; do tool sleep 0.1; done
  exit "$1"
}

echo run >$MAYFLY_CONTROL/step
until [ -e $MAYFLY_CONTROL/go ]; do
  if [ -e $MAYFLY_CONTROL/release ] || [ $MAYFLY_TERMINATED = yes ]; then MAYFLY_STOPPED=yes && finish 143; fi
  tool sleep 0.1
done

# Open for reading too, so that the script survives a restart of the sidecar.
run_steps 1<>$MAYFLY_CONTROL/output 2>&1 &
MAYFLY_SCRIPT=$!
exec 3<>$MAYFLY_CONTROL/ask
while kill -0 $MAYFLY_SCRIPT 2>/dev/null; do
  if [ -e $MAYFLY_CONTROL/stop ] || [ $MAYFLY_TERMINATED = yes ]; then
    MAYFLY_STOPPED=yes
    signal stopping "$(open_files)"
    end_all_others "$(tool cat $MAYFLY_CONTROL/stop 2>/dev/null || echo 30)"
    break
  fi
  answer_for 0.1
done
wait $MAYFLY_SCRIPT
MAYFLY_CODE=$?
signal over
# What the script left running could change files while they upload.
end_all_others 5
finish $MAYFLY_CODE
