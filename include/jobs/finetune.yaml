# yaml-language-server: $schema=../job.schema.json
# Fine-tunes a Hugging Face model. Export HF_TOKEN for `mayfly run finetune`, or store it as an Airflow Variable.
image: pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime
workdir: ../training/finetune
setup: pip install -r requirements.txt
run: torchrun finetune.py --model "$MODEL" --dataset "$DATASET" --lr "$LR" --epochs "$EPOCHS"
envs:
  MODEL: HuggingFaceTB/SmolLM2-360M
  DATASET: Salesforce/wikitext:wikitext-2-raw-v1
  LR: 5e-5
  EPOCHS: 1
secrets: [HF_TOKEN]
accelerators: L4:1
shm_size: 8GB
max_duration: 3h
storage: gs://my-project-mayfly-artifacts
placements:
  - target: gke
    project: my-project
    zone: us-central1-a
    node_service_account: mayfly-nodes@my-project.iam.gserviceaccount.com
