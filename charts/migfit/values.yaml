# values.schema.json refuses a key that is not named here. A duration is written as 90s, 10m or 1h30m.
image:
  # Build it from deploy/Dockerfile, and push it where your nodes can pull it.
  repository: migfit
  # Defaults to the chart's appVersion.
  tag: ""
  # Always, IfNotPresent or Never
  pullPolicy: IfNotPresent
# Such as [{name: registry-login}].
imagePullSecrets: []

# For namespaces without the annotation migfit.io/policy. balanced chooses a device by speed and load, smallest the least that fits.
defaultPolicy: balanced
# Evicts pods of lower priority whose slices are in the way of a waiting pod. If false, that pod waits for a drain.
preemption: true
# Creates a ResourceQuota for the two system- priority classes. Without one, GKE refuses migfit's pods outside kube-system.
priorityClassQuota: false

# error, warn, info or debug, which also logs each decision, plan and eviction
logLevel: info
# json or text
logFormat: json

agent:
  # The RuntimeClass of NVIDIA's container runtime. Leave it empty if that runtime is the default.
  runtimeClassName: ""
  # How a container is given its device: envvar or cdi.
  deviceStrategy: envvar
  # The node's folder with NVIDIA's driver, for nodes where no container runtime gives the agent the driver's library.
  driverRoot: ""
  # Where the node's container runtime reads CDI specs that outlast a reboot.
  staticCdiDir: /etc/cdi
  # Where it reads generated ones. With the cdi strategy the agent writes its own there.
  dynamicCdiDir: /var/run/cdi
  # On OpenShift, the SecurityContextConstraints that the agent may use, such as privileged.
  securityContextConstraints: ""
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # A folder on each node. It holds runs until they are recorded, each card's original layout, and the Python probe.
  stateDir: /var/lib/migfit
  # The agent searches GPU containers' logs for an out-of-memory error. If false, it does not mount them.
  readLogs: true
  # The kubelet's podLogsDir.
  podLogsDir: /var/log/pods
  # The shortest time between two reports of running containers' peaks.
  peakInterval: 2m
  # How long a server's peak must stay the same before it is recorded as a run.
  steadyAfter: 24h
  # How long a device must be free of faults before it is offered again.
  recoverAfter: 10m
  # The agent idles on nodes with no driver. With a runtimeClassName it cannot start there, so select the GPU nodes.
  # The GPU Operator labels them nvidia.com/gpu.present: "true".
  nodeSelector: {}
  # As in a pod's spec.
  affinity: {}
  # Tolerates all taints, since GPU nodes often have some.
  tolerations:
    - operator: Exists
  # A node whose agent is evicted offers no GPU.
  priorityClassName: system-node-critical
  # No limits, because pods that are starting can fail if the agent is killed.
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  # Added to its pods.
  podAnnotations: {}
  # Added to its pods. The chart's own labels win.
  podLabels: {}
  # Added to its container's env.
  extraEnv: []
  # Added to its pods' volumes.
  extraVolumes: []
  # Added to its container's volumeMounts.
  extraVolumeMounts: []

controller:
  # With a single replica, pods are admitted unchanged whenever it is down.
  replicas: 2
  # The lifetime of the webhook's certificate. The controller renews it after half of this, cert-manager after two thirds.
  certificateLifetime: 2160h
  # Creates a PodDisruptionBudget, so that kubectl drain evicts one replica at a time.
  disruptionBudget: true
  # As in a pod's spec.
  nodeSelector: {}
  # As in a pod's spec.
  affinity: {}
  # As in a pod's spec.
  tolerations: []
  # Keeps the pods that depend on the controller from preempting it.
  priorityClassName: system-cluster-critical
  # Its memory grows with the number of pods in the cluster, including those without a GPU.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  # Added to its pods.
  podAnnotations: {}
  # Added to its pods. The chart's own labels win.
  podLabels: {}
  # Added to its container's env.
  extraEnv: []

kueue:
  # Kueue charges a Job for its slices, where its ClusterQueue covers migfit.io/gpu-shares. Needs Kueue 0.19 or later.
  enabled: false

webhook:
  # 32 to 63 lower-case letters and digits, which only the API server should know. If empty, helm install and helm upgrade
  # make one and keep it. helm template and Argo CD cannot, and then any pod may call the webhook.
  token: ""

certManager:
  # cert-manager issues the webhook's certificate, and the controller only reads it.
  enabled: false
  # Such as {kind: ClusterIssuer, name: internal-ca}. If empty, the chart makes a self-signed CA.
  issuerRef: {}

networkPolicy:
  # Blocks all incoming traffic except to the controller's webhook and metrics ports.
  enabled: true
  # Who may call the webhook, as a list of NetworkPolicy peers. It must cover the API server. If empty, anyone may.
  webhookFrom: []
  # Who may read the metrics, in the same form. The kubelet's health checks need no rule.
  metricsFrom: []
  # Egress rules for the agent and the controller. They must cover the API server. If empty, all egress is allowed.
  egress: []

metrics:
  serviceMonitor:
    # Needs the Prometheus Operator.
    enabled: false
    # The time between scrapes.
    interval: 30s
    # The labels by which your Prometheus selects ServiceMonitors.
    labels: {}
  prometheusRule:
    # The alerts. Needs the Prometheus Operator.
    enabled: false
    # A pod that has waited longer for a slice raises an alert.
    longWaitMinutes: 30
    # The labels by which your Prometheus selects rules.
    labels: {}
  dashboard:
    # A ConfigMap for Grafana's sidecar.
    enabled: false
    # The namespace in which the sidecar looks. Defaults to the release's.
    namespace: ""
    # The labels by which the sidecar selects ConfigMaps.
    labels: {grafana_dashboard: "1"}
