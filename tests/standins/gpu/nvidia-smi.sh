#!/bin/sh
# A script sets its GPUs' state by writing it to the file gpu-state in its workdir. Until then it is $GPU_STATE, or
# $GPU_STATE_ATTEMPT_RANK for that rank alone. The lines in capitals are filled in when this is installed.
COUNT
UUID
eval "state=\${GPU_STATE_${MAYFLY_ATTEMPT}_$NODE_RANK:-\${GPU_STATE:-idle}}"
[ ! -s gpu-state ] || read -r state <gpu-state
case $state:$1 in
  hanging:*) trap '' TERM; exec sleep 1000 ;;
  lost:*) echo "Unable to determine the device handle for GPU0000:00:06.0: Unknown Error"; exit 15 ;;
  *:-q)
    echo '<?xml version="1.0" ?><!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v13.dtd"><nvidia_smi_log>'
    for index in $(seq 0 $((count - 1))); do
      echo "<gpu><product_name>NVIDIA H200</product_name><uuid>$uuid$index</uuid><minor_number>9$index</minor_number>"
      echo "<fb_memory_usage><used>0 MiB</used></fb_memory_usage></gpu>"
    done
    echo '</nvidia_smi_log>'
    exit ;;
esac
case $NVIDIA_VISIBLE_DEVICES in GPU-*) count=$(echo "$NVIDIA_VISIBLE_DEVICES" | tr , '\n' | wc -l) ;; esac
[ $state != one-short ] || { count=$((count - 1)); state=idle; }
awk -v state=$state -v count=$count -v asked="${1#*=}" -v turn=$$ -v lacking="$GPU_LACKS" '
  function take(line,  pairs, pair, n) {
    for (n = split(substr(line, index(line, " ") + 1), pairs, "|"); n; n--) { split(pairs[n], pair, "="); value[pair[1]] = pair[2] }
  }
  $1 == "every" { take($0) }
  $1 == state { lines[total++] = $0 }
  END {
    take(lines[turn % total]); fields = split(asked, names, ",")
    for (n = 1; n <= fields; n++) if (!(names[n] in value) || index(lacking, names[n])) {
      printf "Field \"%s\" is not a valid field to query.\n\n", names[n]; exit 2
    }
    for (gpu = 0; gpu < count; gpu++) {
      value["index"] = gpu
      for (n = 1; n <= fields; n++) printf "%s%s", value[names[n]], (n < fields ? ", " : "\n")
    }
  }' <<'END'
RECORDED
END
