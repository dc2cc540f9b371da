# Part of steps.sh: prepares the script's Python processes, so that a hang can be explained.

MAYFLY_SITE=$MAYFLY_RANK_ROOT/code/mayfly/agent/site
# PYTHONPATH reaches every interpreter, unless the script replaces it.
export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$MAYFLY_SITE
export TORCH_FR_BUFFER_SIZE=${TORCH_FR_BUFFER_SIZE:-${TORCH_NCCL_TRACE_BUFFER_SIZE:-2000}}
export TORCH_FR_DUMP_TEMP_FILE=${TORCH_FR_DUMP_TEMP_FILE:-${TORCH_NCCL_DEBUG_INFO_TEMP_FILE:-$MAYFLY_RANK_ROOT/results/diagnostics/flight-recorder-}}
export TORCH_NCCL_DUMP_ON_TIMEOUT=${TORCH_NCCL_DUMP_ON_TIMEOUT:-1}
export TORCH_NCCL_DEBUG_INFO_PIPE_FILE=${TORCH_NCCL_DEBUG_INFO_PIPE_FILE:-$MAYFLY_CONTROL/pipes/flight-recorder-}

prepare_the_pythons() {
  for MAYFLY_PYTHON in "$(command -v python)" "$(command -v python3)" "$PWD/.venv/bin/python"; do
    for MAYFLY_PACKAGES in "${MAYFLY_PYTHON%/bin/*}"/lib/python3*/*-packages "${MAYFLY_PYTHON%/bin/*}"/local/lib/python3*/*-packages; do
      [ -z "$MAYFLY_PYTHON" ] || [ ! -d "$MAYFLY_PACKAGES" ] || prepare "$MAYFLY_PACKAGES"
    done
  done
}

prepare() {
  # PyTorch before 2.9 knows only these names, and later versions warn of them.
  for MAYFLY_TORCH in "$1"/torch-2.[0-8].*-info; do
    [ ! -e "$MAYFLY_TORCH" ] ||
      export TORCH_NCCL_TRACE_BUFFER_SIZE=$TORCH_FR_BUFFER_SIZE TORCH_NCCL_DEBUG_INFO_TEMP_FILE=$TORCH_FR_DUMP_TEMP_FILE
  done
  # For a script that does replace PYTHONPATH. Only what goes with the container is changed, and never a volume.
  [ -n "$MAYFLY_IN_A_CONTAINER" ] && [ ! -e "$1/mayfly.pth" ] || return 0
  case $(tool stat -f -c %t "$1"):$1 in
    794c7630:* | *:"$MAYFLY_RANK_ROOT"/workdir/*)
      # It imports the module by name, since Debian's own sitecustomize comes first on the path.
      echo "$MAYFLY_SITE
import os; os.path.isdir('$MAYFLY_SITE') and __import__('mayfly_stacks')" >"$1/mayfly.pth" ;;
  esac 2>/dev/null
  return 0
}
