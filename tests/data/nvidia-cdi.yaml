# In the shape that `nvidia-ctk cdi generate` writes, for the simulated driver. Its device is stale.
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
  - name: all
    containerEdits:
      deviceNodes:
        - path: /dev/nvidia7
containerEdits:
  env:
    - NVIDIA_VISIBLE_DEVICES=void
  deviceNodes:
    - path: /dev/nvidiactl
  mounts:
    - hostPath: /run/nvidia-sim
      containerPath: /run/nvidia-sim
      options: [rbind]
