# Chart values for NVIDIA's GPU Operator 25.10 or later. They have not been run beside it.
agent:
  runtimeClassName: nvidia
  deviceStrategy: cdi
  # Other nodes do not have that runtime.
  nodeSelector:
    nvidia.com/gpu.present: "true"
