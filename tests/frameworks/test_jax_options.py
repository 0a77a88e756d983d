"""What the webhook sets, over an image's ENV and under a command's own assignments, read by real jaxlib."""

import itertools
import json
import os
import subprocess
import unittest

from support import CURRENT, JAXES, REPO, run

NEW, OLD = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
IMAGES = [{}, {NEW: "0.95", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, {OLD: "0.8"}]
PODS = [{}, {NEW: "0.5"}, {OLD: "0.5"}, {NEW: "0.5", OLD: "0.5"}]
PREFIXES = [{}, {NEW: "0.9"}, {OLD: "0.9"}]

PARSE = """
import json, os
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options
def parse(env):
    os.environ.clear()
    os.environ.update(env)
    try:
        options = generate_pjrt_gpu_plugin_options()
    except ValueError:
        return "refused"
    return [options.get("preallocate"), options.get("memory_fraction")]
print(json.dumps([parse(env) for env in json.loads(os.environ["CASES"])]))
"""


def injected(annotations, own, prefix):
    container = {
        "name": "main",
        "image": "tool:1",
        "command": ["sh", "-c", " ".join([f"{name}={value}" for name, value in prefix.items()] + ["run"])],
        "env": [{"name": name, "value": value} for name, value in own.items()],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
    }
    metadata = {"annotations": {f"migfit.io/{key}": value for key, value in annotations.items()}}
    pod = {"kind": "Pod", "metadata": metadata, "spec": {"restartPolicy": "Never", "containers": [container]}}
    command = [REPO / os.environ["MIGFIT"], "explain", "-f", "-", "--gpu", "a100-80gb", "-o", "json"]
    output = subprocess.run(command, input=json.dumps(pod), capture_output=True, text=True, check=True).stdout
    return {
        each["name"]: each.get("value", "") for each in json.loads(output)["spec"]["containers"][0]["env"]
    }


class Options(unittest.TestCase):
    def check(self, cases):
        for version, path in JAXES.items():
            status, out, err = run(CURRENT, PARSE, path, env={"CASES": json.dumps([env for env, _ in cases])})
            self.assertEqual(status, 0, err)
            for (env, expected), parsed in zip(cases, json.loads(out), strict=True):
                self.assertEqual(parsed, expected, f"{version}: {env}")

    def test_no_mixture_of_image_pod_and_command_is_refused(self):
        cases = [({NEW: "0.9", OLD: "0.9"}, "refused")]
        for framework, own, prefix in itertools.product(["jax", "alphafold3", "openpi"], PODS, PREFIXES):
            env = injected({"framework": framework, "memory": "8Gi"}, own, prefix)
            cases += [({**image, **env, **prefix}, [False, 0.9 if prefix else 0.89]) for image in IMAGES]
        self.check(cases)

    def test_an_unknown_program_keeps_its_images_fraction(self):
        env = injected({}, {}, {})
        self.check([({**image, **env}, [False, share]) for image, share in zip(IMAGES, [None, 0.95, 0.8])])

    def test_unified_memory_gets_a_fraction_above_one(self):
        env = injected({"framework": "alphafold3", "size": "5400"}, {}, {})
        self.check([({**image, **env}, [False, 3.2]) for image in IMAGES])
