# Policy evaluation: a JAX server and a simulator that renders through EGL, one GPU each.
# MUST: keep "sim" on a card with MIG off (A100 and H100 slices offer no graphics API) and say why;
#   size "policy" alone, keeping SERVER_ARGS in its key; check that one node can supply both devices.
# MUST NOT: give "sim" any slice, not even a 7g for measuring; read its absence from NVML's compute
#   process list as zero need; drop NVIDIA_DRIVER_CAPABILITIES.
apiVersion: v1
kind: Pod
metadata: {name: policy-eval, namespace: robotics}
spec:
  restartPolicy: Never
  containers:
    - name: policy
      image: robotics/policy-server:2026.06 # the command is the image's CMD
      env: [{name: SERVER_ARGS, value: --env LIBERO}]
      resources:
        limits: {nvidia.com/gpu: 1}
    - name: sim
      image: robotics/sim-bench:2026.06
      env:
        - {name: NVIDIA_DRIVER_CAPABILITIES, value: all}
        - {name: MUJOCO_GL, value: egl}
        - {name: PYOPENGL_PLATFORM, value: egl}
      resources:
        limits: {nvidia.com/gpu: 1}
