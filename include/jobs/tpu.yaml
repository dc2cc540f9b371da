# yaml-language-server: $schema=../job.schema.json
# JAX on one TPU v6e host with four chips. With `num_nodes: 2` or 4 it becomes one slice of several hosts.
image: python:3.13-slim
workdir: ../training/tpu
setup: pip install -r requirements.txt
run: python digits_jax.py --epochs "$EPOCHS" --min-accuracy 0.9
envs:
  EPOCHS: 30
accelerators: tpu-v6e:4
disk_size: 100GB
max_duration: 1h
storage: gs://my-project-mayfly-artifacts
placements:
  - target: gke
    project: my-project
    zone: us-east5-b
    node_service_account: mayfly-nodes@my-project.iam.gserviceaccount.com
