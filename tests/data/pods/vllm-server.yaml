# vLLM serving an 8B model. It reserves a share of whatever device it gets.
# MUST: recognise vLLM inside the shell string; record "reserved, need unknown"; point the owner to
#   migfit.io/memory; if it is ever shrunk, say that KV cache and throughput shrink too.
# MUST NOT: read 0.45 x 80 GB as a need (0.45 of a 40 GB slice leaves too little for this context length);
#   put a MIG UUID in CUDA_VISIBLE_DEVICES; inject XLA_*; rewrite the flags.
apiVersion: apps/v1
kind: Deployment
metadata: {name: assistant, namespace: services}
spec:
  replicas: 1
  selector: {matchLabels: {app: assistant}}
  template:
    metadata: {labels: {app: assistant}}
    spec:
      containers:
        - name: engine
          image: mirror/vllm-openai:v0.20.1
          command: [sh, -c]
          args: ["vllm serve /models/chat-8b --max-model-len 32768 --gpu-memory-utilization 0.45"]
          livenessProbe: {httpGet: {path: /health, port: 8000}, initialDelaySeconds: 120}
          resources:
            requests: {nvidia.com/gpu: "1", memory: 24Gi}
            limits: {nvidia.com/gpu: "1", memory: 32Gi}
          volumeMounts: [{name: models, mountPath: /models}, {name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: shm, emptyDir: {medium: Memory}}
