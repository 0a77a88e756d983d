# An Argo Workflows step with no retryStrategy. The GPU container comes second, behind a wrapper.
# MUST: patch only "main"; look past "argoexec emissary ... --" for the program; leave ARGO_NODE_ID and
#   ARGO_DEADLINE out of the key; treat the pod as one that will not be retried.
# MUST NOT: assume containers[0]; take an owner to mean retries; delete the pending pod; merge unrelated
#   steps by dropping ARGO_TEMPLATE whole (for script steps and input artifacts it is all that differs).
apiVersion: v1
kind: Pod
metadata:
  name: embed-k4x9q-infer-1180427733
  namespace: pipelines
  labels: {workflows.argoproj.io/workflow: embed-k4x9q, workflows.argoproj.io/completed: "false"}
  annotations: {workflows.argoproj.io/node-name: "embed-k4x9q[0].infer(3:shard-03)"}
  ownerReferences:
    - {apiVersion: argoproj.io/v1alpha1, kind: Workflow, name: embed-k4x9q, controller: true, uid: 00000000-0000-4000-8000-000000000005}
spec:
  restartPolicy: Never
  initContainers:
    - name: init
      image: argoproj/argoexec:v3.5.10
      command: [argoexec, init]
      volumeMounts: [{name: var-run-argo, mountPath: /var/run/argo}]
  containers:
    - name: wait
      image: argoproj/argoexec:v3.5.10
      command: [argoexec, wait]
      volumeMounts: [{name: var-run-argo, mountPath: /var/run/argo}]
    - name: main
      image: bio/jax-embed:1.4
      command: [/var/run/argo/argoexec, emissary, --loglevel, info, "--", python, embed.py]
      args: [--batch, "32", --input, /inputs/shard]
      env:
        - {name: ARGO_CONTAINER_NAME, value: main}
        - {name: ARGO_TEMPLATE, value: '{"name":"infer","inputs":{"artifacts":[{"name":"shard","path":"/inputs/shard","s3":{"key":"shard-03"}}]}}'}
        - {name: ARGO_NODE_ID, value: embed-k4x9q-1180427733}
        - {name: ARGO_DEADLINE, value: "2027-01-10T06:00:00Z"}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts: [{name: var-run-argo, mountPath: /var/run/argo}]
  volumes: [{name: var-run-argo, emptyDir: {}}]
