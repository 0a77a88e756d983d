# One AlphaFold 3 input on a volume: CPU search first, then inference. No retries, no node selector.
# MUST: treat the size as unknown; steer it to an 80 GB device; keep it off V100s (AlphaFold 3 needs
#   other flags there); warn that the GPU is held idle through the search.
# MUST NOT: touch the init container; borrow a peak from another --json_path; delete the pending pod;
#   switch preallocation off in a mode sold as read-only (a near-limit input may then run out of memory).
apiVersion: batch/v1
kind: Job
metadata: {name: fold-complex-17, namespace: folding}
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 0
  template:
    spec:
      restartPolicy: Never
      initContainers:
        - name: search
          image: bio/alphafold3:3.0.1
          command: [python, run_alphafold.py]
          args: [--norun_inference, --json_path=/data/in/c17.json, --db_dir=/data/db, --output_dir=/data/msa]
          volumeMounts: [{name: data, mountPath: /data}]
      containers:
        - name: fold
          image: bio/alphafold3:3.0.1
          command: [python, run_alphafold.py]
          args:
            - --run_data_pipeline=false
            - --json_path
            - /data/msa/c17/c17_data.json
            - --model_dir=/data/weights
            - --output_dir=/data/out
          resources:
            limits: {nvidia.com/gpu: 1, memory: 64Gi}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: folding-data}}]
