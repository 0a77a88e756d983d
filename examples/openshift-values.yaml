# Chart values for OpenShift with NVIDIA's GPU Operator 25.10 or later, and cdi.enabled in its ClusterPolicy. They have
# not been run on OpenShift. See docs/platforms.md.
agent:
  # The controller needs none: it fits restricted-v2.
  securityContextConstraints: privileged
  runtimeClassName: nvidia
  deviceStrategy: cdi
  nodeSelector:
    nvidia.com/gpu.present: "true"
