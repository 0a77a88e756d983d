# Runs with different arguments share one history by its name, and each says how large its input is.
apiVersion: batch/v1
kind: Job
metadata:
  name: fold-2pv7
spec:
  template:
    metadata:
      annotations:
        migfit.io/workload: alphafold3
        migfit.io/size: "596"
    spec:
      restartPolicy: Never
      containers:
        - name: fold
          image: alphafold3:3.0.1
          command: [python, run_alphafold.py, --norun_data_pipeline, --json_path=/data/2pv7.json]
          resources:
            limits: {nvidia.com/gpu: 1}
