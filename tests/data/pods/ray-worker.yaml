# A KubeRay worker. Its spec is the same whatever tasks are sent to it later.
# MUST: treat it as a general-purpose host: resize only on a declared need; leave --num-gpus alone.
# MUST NOT: call an idle worker measured; size new workers from old tasks; wait for the pod to fail
#   before believing an out-of-memory (the task fails, the pod lives); touch the init container.
apiVersion: v1
kind: Pod
metadata:
  name: shared-gpu-worker-8tq2m
  namespace: vision
  labels: {ray.io/cluster: shared, ray.io/group: gpu, ray.io/node-type: worker, ray.io/is-ray-node: "yes"}
  ownerReferences:
    - {apiVersion: ray.io/v1, kind: RayCluster, name: shared, controller: true, uid: 00000000-0000-4000-8000-000000000013}
spec:
  initContainers:
    - name: wait-gcs-ready
      image: mirror/ray:2.46.0-gpu
      command: [bash, -c, "until ray health-check --address shared-head-svc:6379; do sleep 3; done"]
  containers:
    - name: ray-worker
      image: mirror/ray:2.46.0-gpu
      command: [/bin/bash, -lc, "--"]
      args: ["ray start --address=shared-head-svc:6379 --num-cpus=8 --num-gpus=1 --block"]
      env:
        - {name: RAY_ADDRESS, value: "shared-head-svc:6379"}
        - name: RAY_CLOUD_INSTANCE_ID
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
      resources:
        limits: {nvidia.com/gpu: 1, cpu: 8, memory: 32Gi}
