# Chart values for NVIDIA's GPU Operator 25.10 or later. They have not been run beside it. See docs/platforms.md.
agent:
  runtimeClassName: nvidia
  deviceStrategy: cdi
  # Other nodes do not have that runtime.
  nodeSelector:
    nvidia.com/gpu.present: "true"
    # With 26.7 or later, add this: the Operator then waits for the agent to go before it upgrades a driver.
    # nvidia.com/gpu.deploy.client: "true"
