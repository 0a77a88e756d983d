# Needs no annotation. The first run gets a full card and is measured; later ones get a slice when pods wait.
# The image is the test cluster's stand-in for a JAX program.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: fit-
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: stand-in:1.0
          args: [--seconds=3]
          resources:
            limits: {nvidia.com/gpu: 1}
