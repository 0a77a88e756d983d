# An AlphaFold 3 input too big for the card, spilling into host memory on purpose.
# MUST: keep the whole card and all three variables exactly; record the run as "no evidence of need".
# MUST NOT: lower the fraction of 3.2; turn preallocation on; add XLA_PYTHON_CLIENT_MEM_FRACTION;
#   fit this run into the tokens curve; count a host OOMKilled as a GPU out-of-memory.
apiVersion: batch/v1
kind: Job
metadata: {name: fold-capsid, namespace: folding}
spec:
  backoffLimit: 1
  template:
    metadata:
      annotations: {migfit.io/size: "6100"}
    spec:
      restartPolicy: Never
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
      containers:
        - name: fold
          image: bio/alphafold3:3.0.1
          command: [python, run_alphafold.py]
          args: [--norun_data_pipeline, --json_path=/data/in/capsid.json, --model_dir=/data/weights, --output_dir=/data/out]
          env:
            - {name: TF_FORCE_UNIFIED_MEMORY, value: "true"}
            - {name: XLA_CLIENT_MEM_FRACTION, value: "3.2"}
            - {name: XLA_PYTHON_CLIENT_PREALLOCATE, value: "false"}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 300Gi}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: folding-data}}]
