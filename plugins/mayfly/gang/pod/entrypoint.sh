# The main container's first process, run by Mayfly's static shell so that it needs nothing from the image.
# It signals the sidecar through files, and stays until the sidecar has stored what the script left.
busybox=/mayfly/tools/busybox
control=/mayfly/control
stopped=no
terminated=no
trap 'terminated=yes' TERM INT

# Rank 0 is a pod of its own; the others come from an Indexed Job.
export NODE_RANK=$((${JOB_COMPLETION_INDEX:--1} + 1))
export PET_NODE_RANK=$NODE_RANK

nap() { $busybox sleep 0.1; }

run_steps() {
  if bash=$(command -v bash); then set -- "$bash"; else set -- $busybox sh; fi
  for step in setup run; do
    [ -e "/mayfly/scripts/$step" ] || continue
    echo "$step" >$control/step
    "$@" -e -o pipefail "/mayfly/scripts/$step" || return
  done
}

# torchrun's workers leave its process group. As PID 1, `kill -1` means exactly this container's other processes.
end_all_others() {
  if [ $$ = 1 ]; then others=-1; else others=$script; fi
  kill -TERM $others 2>/dev/null
  deadline=$(($($busybox date +%s) + $1))
  while kill -0 $others 2>/dev/null && [ "$($busybox date +%s)" -lt $deadline ]; do nap; done
  kill -KILL $others 2>/dev/null
}

finish() {
  echo "$1 $($busybox cat $control/step) $stopped" >$control/exit.draft
  $busybox mv $control/exit.draft $control/exit
  until [ -e $control/release ]; do nap; done
  exit "$1"
}

echo run >$control/step
until [ -e $control/go ]; do
  if [ -e $control/release ] || [ $terminated = yes ]; then stopped=yes && finish 143; fi
  nap
done

# Open for reading too, so that the script survives a restart of the sidecar.
run_steps 1<>$control/output 2>&1 &
script=$!
while kill -0 $script 2>/dev/null; do
  if [ -e $control/stop ] || [ $terminated = yes ]; then
    stopped=yes
    end_all_others "$($busybox cat $control/stop 2>/dev/null || echo 30)"
    break
  fi
  $busybox sleep 0.25
done
wait $script
code=$?
# What the script left running could change files while they upload.
end_all_others 5
finish $code
