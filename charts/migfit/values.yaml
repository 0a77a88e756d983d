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

# error, warn, info or debug
logLevel: info
# json or text
logFormat: json

agent:
  # NVIDIA's container runtime gives the agent the driver. Name its RuntimeClass unless it is the default.
  runtimeClassName: ""
  # How a container is given its device: envvar or cdi.
  deviceStrategy: envvar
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
  # On a node with no driver the agent idles. With a runtimeClassName, select the nodes that have that runtime. The GPU Operator labels the others nvidia.com/gpu.present: "true".
  nodeSelector: {}
  # As in a pod's spec.
  affinity: {}
  # All taints, since GPU nodes often have some.
  tolerations:
    - operator: Exists
  # An agent that is evicted takes its node's devices with it.
  priorityClassName: system-node-critical
  # No limit, since an agent that is killed can fail pods.
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  # Added to its pods.
  podAnnotations: {}
  # Added to its pods. The chart's own labels win.
  podLabels: {}
  # Added to its container's env.
  extraEnv: []

controller:
  # With one, pods are admitted unchanged while it is down.
  replicas: 2
  # Of the webhook's certificate. The controller renews it after half of this, cert-manager after two thirds.
  certificateLifetime: 2160h
  # A drain takes one replica at a time.
  disruptionBudget: true
  # As in a pod's spec.
  nodeSelector: {}
  # As in a pod's spec.
  affinity: {}
  # As in a pod's spec.
  tolerations: []
  # So that the pods which wait for it cannot preempt it.
  priorityClassName: system-cluster-critical
  # Its memory grows with the cluster's pods.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  # Added to its pods.
  podAnnotations: {}
  # Added to its pods. The chart's own labels win.
  podLabels: {}
  # Added to its container's env.
  extraEnv: []

certManager:
  # cert-manager issues the webhook's certificate, and the controller only reads it.
  enabled: false
  # Such as {kind: ClusterIssuer, name: internal-ca}. If empty, the chart makes a self-signed authority.
  issuerRef: {}

networkPolicy:
  # Nothing may reach the agent, and only the controller's two ports are open.
  enabled: true
  # Who may call the webhook, as a NetworkPolicy's peers. Empty is anyone. It must cover the API server.
  webhookFrom: []
  # Who may read the metrics, likewise. A node can always probe its own pods.
  metricsFrom: []
  # A NetworkPolicy's egress rules, for both parts. Empty sets no limit. They must cover the API server.
  egress: []

metrics:
  serviceMonitor:
    # Needs the Prometheus Operator.
    enabled: false
    # The time between scrapes.
    interval: 30s
    # Those by which your Prometheus selects ServiceMonitors.
    labels: {}
  prometheusRule:
    # The alerts. Needs the Prometheus Operator.
    enabled: false
    # A pod that has waited longer for a slice raises an alert.
    longWaitMinutes: 30
    # Those by which your Prometheus selects rules.
    labels: {}
  dashboard:
    # A ConfigMap for Grafana's sidecar.
    enabled: false
    # Where the sidecar looks. Defaults to the release's.
    namespace: ""
    # Those by which the sidecar selects ConfigMaps.
    labels: {grafana_dashboard: "1"}
