# A JupyterHub notebook: no owner, its own scheduler, a privileged init container, a fresh token per spawn.
# MUST: treat it as interactive (an administrator's default slice or a declared need); judge privilege
#   on the GPU container alone; have its slice carved although schedulerName is not the default.
# MUST NOT: size today's notebook from yesterday's; copy the token into a GpuWorkload, Event or log;
#   delete the pending pod; make it wait for an 80 GB device until the spawn times out.
apiVersion: v1
kind: Pod
metadata:
  name: jupyter-user-a
  namespace: notebooks
  labels: {app: jupyterhub, component: singleuser-server, hub.jupyter.org/username: user-a}
spec:
  restartPolicy: OnFailure
  schedulerName: jupyterhub-user-scheduler
  initContainers:
    - name: block-cloud-metadata
      image: mirror/k8s-network-tools:4.1.0
      command: ["true"] # stands in for the chart's firewall rule
      securityContext: {privileged: true, runAsUser: 0}
  containers:
    - name: notebook
      image: notebooks/cuda-lab:2026.09
      args: [jupyterhub-singleuser]
      env:
        - {name: JUPYTERHUB_USER, value: user-a}
        - {name: JUPYTERHUB_API_TOKEN, value: fake-value-that-must-not-be-copied}
        - {name: JUPYTERHUB_SERVICE_PREFIX, value: /user/user-a/}
      resources:
        requests: {nvidia.com/gpu: "1", memory: 8Gi}
        limits: {nvidia.com/gpu: "1"}
