# AlphaFold 3 campaign: one Indexed Job, admitted by Kueue; inputs range from 200 to 4,500 tokens.
# MUST: recognise AlphaFold 3 inside the shell string; treat the size as unknown; keep to nodes the
#   flavor's nodeSelector allows; say in the decision that Kueue has charged a whole GPU for this pod.
# MUST NOT: size one index from another's peak; change parallelism (Kueue suspends the Job, which kills
#   its running pods); leave both JAX fraction variables non-empty; set XLA_FLAGS.
apiVersion: batch/v1
kind: Job
metadata:
  name: binder-screen
  namespace: folding
  labels: {kueue.x-k8s.io/queue-name: folding}
spec:
  suspend: false # Kueue has admitted it and added the nodeSelector
  completionMode: Indexed
  completions: 400
  parallelism: 16
  backoffLimit: 6
  template:
    spec:
      restartPolicy: Never
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
      containers:
        - name: fold
          image: bio/alphafold3:3.0.1
          command: [bash, -c]
          args:
            - >-
              python run_alphafold.py --norun_data_pipeline --model_dir=/data/weights
              --json_path=/data/screen/${JOB_COMPLETION_INDEX}.json --output_dir=/data/out
          resources:
            limits: {nvidia.com/gpu: 1, memory: 64Gi}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: folding-data}}]
