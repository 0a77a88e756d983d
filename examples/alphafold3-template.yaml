# For `migfit fold DIR --template`. Write the Job as if one pod folded the whole folder.
apiVersion: batch/v1
kind: Job
metadata:
  name: screen
spec:
  parallelism: 16
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: fold
          image: alphafold3:3.0.1
          command: [python, run_alphafold.py]
          args: [--input_dir=/data/in, --output_dir=/data/out, --model_dir=/data/weights, --db_dir=/data/db]
          resources:
            limits: {nvidia.com/gpu: 1, cpu: 8, memory: 64Gi}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: folding-data}}]
