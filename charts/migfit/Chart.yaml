apiVersion: v2
name: migfit
description: Gives each GPU pod the smallest MIG slice that its measured memory need fits
type: application
version: 0.1.0
appVersion: 0.1.0
# For the webhook's matchConditions and the agent's ValidatingAdmissionPolicy.
kubeVersion: ">=1.30.0-0"
keywords: [gpu, mig, nvidia, jax]
