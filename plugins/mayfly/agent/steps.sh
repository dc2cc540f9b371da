# Runs `setup` and `run` for entrypoint.sh. It prints its process id, and writes their exit code to descriptor 4.
MAYFLY_CONTROL=$MAYFLY_RANK_ROOT/control

tool() { $MAYFLY_RANK_ROOT/tools/busybox "$@"; }

. $MAYFLY_RANK_ROOT/code/mayfly/agent/launchers.sh
. $MAYFLY_RANK_ROOT/code/mayfly/agent/diagnostics.sh

run_steps() {
  if command -v bash >/dev/null; then set -- bash; else set -- $MAYFLY_RANK_ROOT/tools/busybox sh; fi
  describe_the_gang
  for MAYFLY_STAGE in setup run; do
    [ -e $MAYFLY_RANK_ROOT/scripts/$MAYFLY_STAGE ] || continue
    echo $MAYFLY_STAGE >$MAYFLY_CONTROL/step
    [ $MAYFLY_STAGE = setup ] || link_accelerate_config
    prepare_the_pythons
    true >$MAYFLY_CONTROL/began-$MAYFLY_STAGE
    # In a session of its own, or a script's `kill 0` would reach this shell.
    tool setsid "$@" -e -o pipefail $MAYFLY_RANK_ROOT/scripts/$MAYFLY_STAGE 4>&- || return
  done
}

echo $$
# Open for reading too, so that the script survives a restart of the sidecar.
exec </dev/null 1<>$MAYFLY_CONTROL/pipes/output 2>&1
run_steps
echo $? >&4
