# Chart values for k3s with NVIDIA's driver and container toolkit on the host, without the GPU Operator. They have
# not been run on k3s. See docs/platforms.md.
agent:
  # k3s supplies this RuntimeClass. Each GPU pod must name it too, unless k3s runs with --default-runtime=nvidia.
  runtimeClassName: nvidia
  deviceStrategy: envvar
  # Only nodes with the toolkit have that runtime. Label them: kubectl label node NAME nvidia.com/gpu.present=true
  nodeSelector:
    nvidia.com/gpu.present: "true"
