# AlphaFold 3 as an Argo Workflow: one input is counted and searched on CPUs, then folded on a slice.
# `job` is the name inside the input, as the search writes it.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: fold-
spec:
  entrypoint: fold
  arguments:
    parameters:
      - {name: input, value: /data/in/2pv7.json}
      - {name: job, value: 2pv7}
  volumes: [{name: data, persistentVolumeClaim: {claimName: folding-data}}]
  templates:
    - name: fold
      steps:
        - - {name: count, template: count}
          - {name: search, template: search}
        - - name: infer
            template: infer
            arguments:
              parameters: [{name: tokens, value: "{{steps.count.outputs.result}}"}]
    - name: count
      container:
        image: migfit:0.1.0
        command: [migfit, tokens, "{{workflow.parameters.input}}"]
        volumeMounts: [{name: data, mountPath: /data}]
    - name: search
      container:
        image: alphafold3:3.0.1
        command: [python, run_alphafold.py, --norun_inference, --db_dir=/data/db, --output_dir=/data/search]
        args: ["--json_path={{workflow.parameters.input}}"]
        volumeMounts: [{name: data, mountPath: /data}]
    - name: infer
      inputs:
        parameters: [{name: tokens}]
      metadata:
        annotations:
          migfit.io/size: "{{inputs.parameters.tokens}}"
      container:
        image: alphafold3:3.0.1
        command: [python, run_alphafold.py, --norun_data_pipeline, --model_dir=/data/weights, --output_dir=/data/out]
        args: ["--json_path=/data/search/{{workflow.parameters.job}}/{{workflow.parameters.job}}_data.json"]
        resources:
          limits: {nvidia.com/gpu: 1, memory: 64Gi}
        volumeMounts: [{name: data, mountPath: /data}]
