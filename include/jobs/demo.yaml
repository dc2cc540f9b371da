# yaml-language-server: $schema=../job.schema.json
# Two nodes train one classifier on scikit-learn's handwritten digits. Start it with: mayfly run demo
workdir: ../training/digits
run: torchrun train.py --epochs "$EPOCHS" --lr "$LR" --min-accuracy "$MIN_ACCURACY"
envs:
  EPOCHS: 30
  LR: 3e-3
  MIN_ACCURACY: 0.95
num_nodes: 2
accelerators: T4:1
placements:
  - target: local
