"""Run by pynvml.rs, with the simulated driver on the library path."""

import ctypes
import os
import subprocess
import unittest
from unittest import mock

import pynvml as nv

MIB = 1 << 20


def control(*args):
    subprocess.run([os.environ["SIM_CONTROL"], *args], check=True)


def start_job(device, *args, **env):
    env = {**os.environ, "NVIDIA_VISIBLE_DEVICES": nv.nvmlDeviceGetUUID(device), **env}
    command = [os.environ["SIM_JOB"], *args]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


class Driver(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        control("init", "test", "h100-80gb:mig,t4")
        nv.nvmlInit()
        cls.card = nv.nvmlDeviceGetHandleByIndex(0)

    def refused(self, code, call, *args, **kwargs):
        with self.assertRaises(nv.NVMLError) as caught:
            call(*args, **kwargs)
        self.assertEqual(caught.exception.value, code)

    def create(self, constant, start, size):
        profile = nv.nvmlDeviceGetGpuInstanceProfileInfo(self.card, constant)
        placement = ctypes.byref(nv.c_nvmlGpuInstancePlacement_t(start, size))
        return nv.nvmlDeviceCreateGpuInstanceWithPlacement(self.card, profile.id, placement)

    def small_slice(self):
        instance = self.create(nv.NVML_GPU_INSTANCE_PROFILE_1_SLICE, 6, 1)
        compute = nv.nvmlGpuInstanceCreateComputeInstance(instance, 0)
        self.addCleanup(nv.nvmlGpuInstanceDestroy, instance)
        self.addCleanup(nv.nvmlComputeInstanceDestroy, compute)
        return instance, compute, nv.nvmlDeviceGetMigDeviceHandleByIndex(self.card, 0)

    def test_profiles_and_placements(self):
        self.assertEqual(nv.nvmlDeviceGetName(self.card), "NVIDIA H100 80GB HBM3")
        self.assertEqual(nv.nvmlDeviceGetMigMode(self.card), [1, 1])
        info = nv.nvmlDeviceGetGpuInstanceProfileInfo(self.card, nv.NVML_GPU_INSTANCE_PROFILE_3_SLICE)
        facts = (info.name, info.id, info.sliceCount, info.multiprocessorCount, info.memorySizeMB)
        self.assertEqual(facts, ("MIG 3g.40gb", 9, 3, 60, 40448))
        placements, count = (nv.c_nvmlGpuInstancePlacement_t * 2)(), ctypes.c_uint()
        nv.nvmlDeviceGetGpuInstancePossiblePlacements(self.card, info.id, placements, ctypes.byref(count))
        self.assertEqual([(p.start, p.size) for p in placements], [(0, 4), (4, 4)])

    def test_refusals(self):
        instance, _, device = self.small_slice()
        self.assertEqual(nv.nvmlGpuInstanceGetInfo(instance).placement.start, 6)
        self.refused(nv.NVML_ERROR_INSUFFICIENT_RESOURCES, self.create, 2, 4, 4)
        self.refused(nv.NVML_ERROR_INVALID_ARGUMENT, self.create, 2, 1, 4)
        self.refused(nv.NVML_ERROR_IN_USE, nv.nvmlGpuInstanceDestroy, instance)
        self.assertEqual(nv.nvmlDeviceSetMigMode(self.card, 0), nv.NVML_ERROR_IN_USE)
        self.refused(nv.NVML_ERROR_NOT_FOUND, nv.nvmlDeviceGetMigDeviceHandleByIndex, self.card, 1)
        self.refused(nv.NVML_ERROR_NOT_SUPPORTED, nv.nvmlDeviceGetMigMode, nv.nvmlDeviceGetHandleByIndex(1))
        self.refused(nv.NVML_ERROR_ARGUMENT_VERSION_MISMATCH, nv.nvmlDeviceGetMemoryInfo, device, version=40)

    def test_another_process_holds_memory_until_it_dies(self):
        _, compute, device = self.small_slice()
        with start_job(device, "--seconds=60") as job:
            job.stdout.readline()
            self.assertEqual(job.stdout.readline(), "pool: 7488 MiB\n", "three quarters of 9984 MiB")
            [process] = nv.nvmlDeviceGetComputeRunningProcesses(device)
            self.assertEqual((process.pid, process.usedGpuMemory), (job.pid, (7488 + 196) * MIB))
            memory = nv.nvmlDeviceGetMemoryInfo(device, version=nv.nvmlMemory_v2)
            self.assertEqual((memory.total, memory.used), (9984 * MIB, process.usedGpuMemory + 6 * MIB))
            self.refused(nv.NVML_ERROR_IN_USE, nv.nvmlComputeInstanceDestroy, compute)
            job.kill()
        self.assertEqual(nv.nvmlDeviceGetComputeRunningProcesses(device), [])

    def test_the_stand_in_fails_as_jax_does(self):
        _, _, device = self.small_slice()
        both_names = {"XLA_CLIENT_MEM_FRACTION": "0.9", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
        for env, code, text in [
            ({"XLA_CLIENT_MEM_FRACTION": "0.3"}, 1, "RESOURCE_EXHAUSTED: Out of memory while trying"),
            (both_names, 0, "running on the CPU"),
            ({"CUDA_VISIBLE_DEVICES": "3"}, 0, "running on the CPU"),
        ]:
            job = start_job(device, "--seconds=0", **env)
            self.assertIn(text, job.communicate()[0])
            self.assertEqual(job.returncode, code)

    def test_a_user_and_a_container_are_refused(self):
        _, _, device = self.small_slice()
        with mock.patch.dict(os.environ, NVIDIA_SIM_CALLER="user"):
            self.refused(nv.NVML_ERROR_NO_PERMISSION, self.create, 0, 0, 1)
            self.assertEqual(nv.nvmlDeviceGetName(device), "NVIDIA H100 80GB HBM3 MIG 1g.10gb")
        with mock.patch.dict(os.environ, NVIDIA_VISIBLE_DEVICES=nv.nvmlDeviceGetUUID(device)):
            self.assertEqual(nv.nvmlDeviceGetCount(), 1)
            self.refused(
                nv.NVML_ERROR_NO_PERMISSION, nv.nvmlDeviceGetMemoryInfo, self.card, version=nv.nvmlMemory_v2
            )
            self.assertEqual(nv.nvmlDeviceGetMemoryInfo(device, version=nv.nvmlMemory_v2).total, 9984 * MIB)

    def test_a_card_with_slices_hides_its_remapped_rows(self):
        self.assertEqual(nv.nvmlDeviceGetRemappedRows(self.card), (0, 0, 0, 0))
        self.small_slice()
        self.refused(nv.NVML_ERROR_NOT_SUPPORTED, nv.nvmlDeviceGetRemappedRows, self.card)
        fields = [nv.NVML_FI_DEV_REMAPPED_PENDING, nv.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
        codes = [value.nvmlReturn for value in nv.nvmlDeviceGetFieldValues(self.card, fields)]
        self.assertEqual(codes, [nv.NVML_ERROR_NOT_SUPPORTED, nv.NVML_SUCCESS])

    def test_a_fault_spoils_as_many_calls_as_asked(self):
        control("fault", "nvmlDeviceGetCount_v2", "--code=15", "--times=1")
        self.refused(nv.NVML_ERROR_GPU_IS_LOST, nv.nvmlDeviceGetCount)
        self.assertEqual(nv.nvmlDeviceGetCount(), 2)


if __name__ == "__main__":
    unittest.main()
