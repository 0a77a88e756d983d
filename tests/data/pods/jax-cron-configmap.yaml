# Nightly JAX training: a moving image tag, settings in a ConfigMap, device variables left from a workstation.
# MUST: remove valueFrom when it replaces a variable (value plus valueFrom makes the pod invalid); change
#   CUDA_VISIBLE_DEVICES=3 to 0, drop NVIDIA_VISIBLE_DEVICES, and name both in the decision; extend
#   PYTHONPATH; distrust history once the ConfigMap or image digest changes; be idempotent if reinvoked.
# MUST NOT: append a duplicate variable; let the slice escape a quota on requests.nvidia.com/gpu.
apiVersion: batch/v1
kind: CronJob
metadata: {name: surrogate-nightly, namespace: physics}
spec:
  schedule: "30 1 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: train
              image: physics/surrogate:latest
              command: [python, -m, surrogate.fit, --batch, $(BATCH_SIZE)]
              envFrom: [{configMapRef: {name: surrogate-settings}}]
              env:
                - name: XLA_PYTHON_CLIENT_MEM_FRACTION
                  valueFrom: {configMapKeyRef: {name: surrogate-settings, key: POOL_SHARE}}
                - {name: CUDA_VISIBLE_DEVICES, value: "3"}
                - {name: NVIDIA_VISIBLE_DEVICES, value: all}
                - {name: PYTHONPATH, value: /opt/surrogate}
              resources:
                limits: {nvidia.com/gpu: 1, memory: 32Gi}
