# A PaddleOCR service under Argo CD. Its memory follows the largest page that anyone sends.
# MUST: wait for real traffic before calling it measured; notice out-of-memory errors in a process that
#   stays up or restarts in place; get the pod replaced on a larger slice, or raise an alert.
# MUST NOT: shrink from a quiet weekend; inject XLA_* or FLAGS_allocator_strategy=fixed; treat Paddle's
#   fraction as a cap; edit the Deployment (Argo CD would report drift and revert it).
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ocr
  namespace: services
  annotations: {argocd.argoproj.io/tracking-id: "ocr:apps/Deployment:services/ocr"}
spec:
  replicas: 2
  selector: {matchLabels: {app: ocr}}
  template:
    metadata: {labels: {app: ocr}}
    spec:
      containers:
        - name: server
          image: docs/paddlex:3.0.1-gpu
          command: [paddlex, --serve, --pipeline, OCR, --device, "gpu:0", --port, "8080"]
          env: [{name: FLAGS_fraction_of_gpu_memory_to_use, value: "0.8"}]
          readinessProbe: {tcpSocket: {port: 8080}}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
