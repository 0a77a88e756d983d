# One rank of a four-pod Kubeflow PyTorchJob. It asks for one GPU but is part of an NCCL group.
# MUST: spot the group (owner kind, WORLD_SIZE above 1) and keep every rank on a whole card.
# MUST NOT: put a rank on a slice (NCCL on MIG is experimental at best, with no peer-to-peer); give ranks
#   different devices; remake one rank alone; count on OnFailure to resize it (same pod, same slice).
apiVersion: v1
kind: Pod
metadata:
  name: segment-worker-1
  namespace: vision
  labels:
    training.kubeflow.org/job-name: segment
    training.kubeflow.org/replica-type: worker
    training.kubeflow.org/replica-index: "1"
  ownerReferences:
    - {apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: segment, controller: true, uid: 00000000-0000-4000-8000-000000000012}
spec:
  restartPolicy: OnFailure
  containers:
    - name: pytorch
      image: vision/segment:0.8
      args: [--dist-backend, nccl, --batch, "8"]
      env:
        - {name: MASTER_ADDR, value: segment-master-0}
        - {name: MASTER_PORT, value: "23456"}
        - {name: WORLD_SIZE, value: "4"}
        - {name: RANK, value: "2"}
      resources:
        limits: {nvidia.com/gpu: 1}
