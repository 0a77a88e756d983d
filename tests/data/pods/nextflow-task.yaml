# A task from Nextflow's k8s executor: no owner, no env, and the real command is in a file on the volume.
# MUST: group by image plus nextflow.io/processName, for advice; shrink only with a size or a declared
#   need; rewrite requests and limits together; record the outcome even if the pod is deleted at once.
# MUST NOT: key on the work directory, run name or container name (all unique); create a GpuWorkload per
#   task; delete the pending pod; slow it past its deadline; leave both JAX fraction names non-empty.
apiVersion: v1
kind: Pod
metadata:
  name: nf-7c41e09ab2d35f6680c1d4e7f3a9b025-5d1c2
  namespace: pipelines
  labels:
    nextflow.io/app: nextflow
    nextflow.io/processName: FOLD_INFERENCE
    nextflow.io/runName: example_run
    nextflow.io/sessionId: uuid-00000000-0000-4000-8000-000000000004
    nextflow.io/taskName: FOLD_INFERENCE_target_212
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 3600
  containers:
    - name: nf-7c41e09ab2d35f6680c1d4e7f3a9b025-5d1c2
      image: bio/structure-tools:2026.03 # AlphaFold 3 inside, with its ENV
      args:
        - /bin/bash
        - -ue
        - -o
        - pipefail
        - -c
        - >-
          bash /scratch/7c/41e09ab2d35f6680c1d4e7f3a9b025/.command.run 2>&1 |
          tee /scratch/7c/41e09ab2d35f6680c1d4e7f3a9b025/.command.log
      resources:
        requests: {cpu: 8, memory: 65536Mi, nvidia.com/gpu: 1}
        limits: {memory: 65536Mi, nvidia.com/gpu: 1}
      volumeMounts: [{name: vol-1, mountPath: /scratch}]
  volumes: [{name: vol-1, persistentVolumeClaim: {claimName: pipeline-scratch}}]
