# OpenPI LoRA fine-tune. The fraction is a shell prefix, so it beats anything the webhook injects.
# MUST: size for a pool capped at 0.9 of the slice; share history across --exp-name values but not across
#   config names or --batch-size; report that the shell's value won; allow for the slowdown on a slice.
# MUST NOT: set a non-empty XLA_CLIENT_MEM_FRACTION (JAX would train on the CPU); edit the shell string;
#   gamble on a retry (--overwrite discards the checkpoints); pick a slice that misses the deadline.
apiVersion: batch/v1
kind: Job
metadata: {name: towel-lora-0412, namespace: robotics}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 86400
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: robotics/openpi:2026.06
          command: [bash, -lc]
          args:
            - |
              uv run scripts/compute_norm_stats.py --config-name towel_lora
              XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 uv run scripts/train.py towel_lora \
                --batch-size=16 --exp-name=towel-0412 --overwrite
          env:
            - name: WANDB_API_KEY
              valueFrom: {secretKeyRef: {name: tracking, key: token}}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 96Gi}
