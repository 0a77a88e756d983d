# A server's peak follows its traffic, so it says what it needs: here 18 GiB and two compute slices.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: policy-server
spec:
  selector:
    matchLabels: {app: policy-server}
  template:
    metadata:
      labels: {app: policy-server}
      annotations:
        migfit.io/memory: 18Gi
        migfit.io/min-compute: "2"
        migfit.io/framework: jax
    spec:
      containers:
        - name: server
          image: policy-server:1.0
          resources:
            limits: {nvidia.com/gpu: 1}
