# Chart values for measuring on GKE Standard, beside Google's driver and device plugin. Do not label a node
# migfit.io/mig with these. They have not been run on GKE. See docs/platforms.md.
priorityClassQuota: true
agent:
  # These nodes have no container runtime of NVIDIA's to mount the library.
  driverRoot: /home/kubernetes/bin/nvidia
  # The driver's device files can appear after the agent's container was created.
  extraVolumes:
    - {name: dev, hostPath: {path: /dev, type: Directory}}
  extraVolumeMounts:
    - {name: dev, mountPath: /dev}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: cloud.google.com/gke-accelerator, operator: Exists}
