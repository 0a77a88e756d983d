# OpenPI sharded over two whole cards.
# MUST: keep nvidia.com/gpu: 2 and both cards visible; report a peak for each card; leave (or make) two
#   cards on one node with MIG off so that it can be scheduled.
# MUST NOT: inject CUDA_VISIBLE_DEVICES=0 (the mesh needs two devices); cut the count; swap in slices.
apiVersion: batch/v1
kind: Job
metadata: {name: towel-full, namespace: robotics}
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: robotics/openpi:2026.06
          command: [uv, run, scripts/train.py]
          args: [towel_full, --fsdp-devices=2, --exp-name=towel-full, --resume]
          env: [{name: XLA_PYTHON_CLIENT_MEM_FRACTION, value: "0.9"}]
          resources:
            limits: {nvidia.com/gpu: 2, memory: 200Gi}
