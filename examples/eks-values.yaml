# Chart values for EKS with the Amazon Linux 2023 NVIDIA image, without the GPU Operator. They have not been run on
# EKS. See docs/platforms.md.
agent:
  # On that image NVIDIA's runtime is containerd's default, so the agent needs no RuntimeClass and idles on other nodes.
  runtimeClassName: ""
  deviceStrategy: envvar
  # From Kubernetes 1.35 on, the image labels its GPU nodes, and you can keep the agent to them:
  # nodeSelector:
  #   nvidia.com/gpu.present: "true"
