# Chart values for NVIDIA's GPU Operator with cdi.nriPluginEnabled, which leaves no RuntimeClass nvidia.
# They have not been run beside it. See docs/platforms.md.
agent:
  deviceStrategy: cdi
  # The Operator allows this in its own namespace, and in those that its NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES lists.
  podAnnotations:
    nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all
  nodeSelector:
    nvidia.com/gpu.present: "true"
