image:
  # Build it from deploy/Dockerfile, and push it where your nodes can pull it.
  repository: migfit
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# error, warn, info or debug
logLevel: info

agent:
  # NVIDIA's container runtime gives the agent the driver. Name its RuntimeClass unless it is the default.
  runtimeClassName: ""
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # Where finished runs wait on each node until they are recorded, and where the probe is mounted from.
  stateDir: /var/lib/migfit
  # The least time between reports of running containers' peaks.
  peakInterval: 2m
  # How long a server's peak must stand before it counts as measured.
  steadyAfter: 24h
  # How long a device must be free of faults before it is offered again.
  recoverAfter: 10m
  # On a node with no driver the agent idles.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}

controller:
  replicas: 2
  # The webhook's certificate is renewed after half of this.
  certificateLifetime: 2160h
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}
