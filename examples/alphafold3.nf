// AlphaFold 3 under Nextflow's k8s executor. Nextflow hides a task's command in a file, so the inference
// task says what it is and how large. /data must be the claim that the executor mounts.

params.inputs = '/data/in/*.json'

process COUNT {
    container 'migfit:0.1.0'
    pod runAsUser: 0 // or whoever may write the work folder

    input:
    path json

    output:
    tuple path(json), stdout

    script:
    """
    migfit tokens ${json}
    """
}

process SEARCH {
    container 'alphafold3:3.0.1'
    cpus 8
    memory '64 GB'

    input:
    tuple path(json), val(tokens)

    output:
    tuple path('searched/*/*_data.json'), val(tokens)

    script:
    """
    python /app/alphafold/run_alphafold.py --norun_inference --json_path=${json} --db_dir=/data/db --output_dir=searched
    """
}

process INFER {
    container 'alphafold3:3.0.1'
    accelerator 1, type: 'nvidia.com/gpu'
    memory '64 GB'
    pod {
        [
            [annotation: 'migfit.io/framework', value: 'alphafold3'],
            [annotation: 'migfit.io/size', value: tokens.trim()],
        ]
    }
    publishDir '/data/out'

    input:
    tuple path(json), val(tokens)

    output:
    path 'folded/*'

    script:
    """
    python /app/alphafold/run_alphafold.py --norun_data_pipeline --json_path=${json} --model_dir=/data/weights --output_dir=folded
    """
}

workflow {
    INFER(SEARCH(COUNT(channel.fromPath(params.inputs))).transpose())
}
