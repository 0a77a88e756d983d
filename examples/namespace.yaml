apiVersion: v1
kind: Namespace
metadata:
  name: research
  labels:
    migfit.io/mode: enforce
  annotations:
    # For notebooks, and other pods that history cannot size.
    migfit.io/default-memory: 9Gi
