# yaml-language-server: $schema=../job.schema.json
# Prepares data, tries four settings, and tests the best model, all on one cluster. Start it with: mayfly run sweep
workdir: ../training/tuning
accelerators: T4:1
placements:
  - target: local
steps:
  - name: prepare
    run: python prepare.py
    accelerators: none
  - name: train
    run: python fit.py --lr "$LR" --width "$WIDTH" --data /data
    file_mounts: {/data: step://prepare}
    matrix: {LR: [1e-3, 1e-2], WIDTH: [16, 128]}
    max_parallel: 2
    best: {min: eval_loss}
  - name: evaluate
    run: python evaluate.py --model /model --data /data
    accelerators: none
    file_mounts: {/model: step://train, /data: step://prepare}
    gate: {metric: accuracy, min: 0.9}
