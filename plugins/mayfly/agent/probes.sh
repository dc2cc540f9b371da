# Answers one question of the sidecar, which sees neither this container's GPUs nor its processes.
# $1 is the kind. The question is in the file asked-$1, and the answer appears as answer-$1.
MAYFLY_CONTROL=$MAYFLY_RANK_ROOT/control
MAYFLY_PROBES=$MAYFLY_CONTROL/probes

tool() { $MAYFLY_RANK_ROOT/tools/busybox "$@"; }

gpus() {
  nvidia-smi --query-gpu="$1" --format=csv,noheader,nounits
  echo "
exit $?"
}

# PyTorch's flight recorder writes its dump when something comes through its pipe.
dump_the_flight_recorder() {
  for MAYFLY_PIPE in $MAYFLY_CONTROL/pipes/flight-recorder-*; do
    [ ! -p "$MAYFLY_PIPE" ] || echo 1 1<>"$MAYFLY_PIPE"
  done
}

# site/mayfly_stacks.py makes a Python process write its stack to the file `stacks` on SIGURG, which else does nothing.
# The processes share that file, so they are asked one at a time.
stacks() {
  [ "$1" != last ] || dump_the_flight_recorder
  true >$MAYFLY_PROBES/stacks
  for MAYFLY_PID in $(tool ls -ln /proc/[0-9]*/fd 2>/dev/null |
    tool awk -F/ -v file="$(tool realpath $MAYFLY_PROBES/stacks)" '/^\/proc\// { pid = $3 }
      substr($0, length($0) - length(file) + 1) == file { print pid }' | tool sort -nu); do
    MAYFLY_RANK=$(tool tr '\0' '\n' </proc/$MAYFLY_PID/environ | tool sed -n 's/^RANK=\([0-9]*\)$/\1/p')
    echo "Process $MAYFLY_PID $MAYFLY_RANK" >>$MAYFLY_PROBES/stacks
    MAYFLY_SIZE=$(tool stat -c %s $MAYFLY_PROBES/stacks)
    kill -URG $MAYFLY_PID || continue
    MAYFLY_BEFORE=$MAYFLY_SIZE
    for MAYFLY_TRY in $(tool seq 25); do
      tool sleep 0.02
      MAYFLY_NOW=$(tool stat -c %s $MAYFLY_PROBES/stacks)
      [ $MAYFLY_NOW = $MAYFLY_SIZE ] || [ $MAYFLY_NOW != $MAYFLY_BEFORE ] || break
      MAYFLY_BEFORE=$MAYFLY_NOW
    done
  done 2>/dev/null
  tool cat $MAYFLY_PROBES/stacks
}

read -r MAYFLY_QUESTION <$MAYFLY_PROBES/asked-$1
$1 "$MAYFLY_QUESTION" >$MAYFLY_PROBES/answer-$1.draft 2>&1
tool mv $MAYFLY_PROBES/answer-$1.draft $MAYFLY_PROBES/answer-$1
