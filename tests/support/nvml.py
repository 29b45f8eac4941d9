"""A stand-in for NVIDIA's C library, under the real `pynvml`, so that every call goes through its real wrappers."""

import pynvml
from pynvml import NVML_ERROR_INSUFFICIENT_SIZE, NVML_ERROR_NOT_FOUND, NVML_SUCCESS

PROCESS_BYTES, BOOKKEEPING_BYTES = 2 << 30, 10 << 20


class FakeLibrary:
    """One GPU. Its functions are NVML's, and answer through their pointers."""

    def __init__(self, uuid, pids):
        self.uuid, self.pids, self.graphics_pids = uuid, pids, []
        self.figure, self.figure_status = 0, NVML_SUCCESS
        self.samples, self.no_samples_status = [], NVML_ERROR_NOT_FOUND
        self.sm_activity = None
        self.unlisted_bytes, self.process_bytes, self.memory_status = 0, PROCESS_BYTES, NVML_SUCCESS
        self.init_status, self.count, self.driver = NVML_SUCCESS, 1, "580.65.06"

    def install(self, setattr=setattr):
        setattr(pynvml, "nvmlLib", self)
        setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return self

    def nvmlInitWithFlags(self, flags):
        return self.init_status

    def nvmlSystemGetDriverVersion(self, version, size):
        version.value = self.driver.encode()
        return NVML_SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = self.count
        return NVML_SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, device):
        return NVML_SUCCESS

    def nvmlDeviceGetName(self, device, name, size):
        name.value = b"NVIDIA H100"
        return NVML_SUCCESS

    def nvmlDeviceGetUUID(self, device, uuid, size):
        uuid.value = self.uuid.encode()
        return NVML_SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, device):
        return NVML_SUCCESS if uuid.value.decode() == self.uuid else NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetUtilizationRates(self, device, rates):
        rates._obj.gpu = self.figure
        return self.figure_status

    def nvmlDeviceGetMemoryInfo(self, device, memory):
        memory._obj.used, memory._obj.total = 1, 10
        return NVML_SUCCESS

    def nvmlDeviceGetMemoryInfo_v2(self, device, memory):
        listed_bytes = len({*self.pids, *self.graphics_pids}) * PROCESS_BYTES
        memory._obj.used = BOOKKEEPING_BYTES + listed_bytes + self.unlisted_bytes
        return self.memory_status

    def nvmlDeviceGetComputeRunningProcesses_v3(self, device, count, processes):
        return _fill(count, processes, self._processes(self.pids), NVML_SUCCESS)

    def nvmlDeviceGetGraphicsRunningProcesses_v3(self, device, count, processes):
        return _fill(count, processes, self._processes(self.graphics_pids), NVML_SUCCESS)

    def _processes(self, pids):
        return [{"pid": pid, "usedGpuMemory": self.process_bytes} for pid in pids]

    def nvmlDeviceGetProcessUtilization(self, device, samples, count, since):
        found = [{"pid": pid, "smUtil": share, "timeStamp": since.value + 1} for pid, share in self.samples]
        return _fill(count, samples, found, self.no_samples_status)

    def nvmlGpmQueryDeviceSupport(self, device, support):
        support._obj.isSupportedDevice = self.sm_activity is not None
        return NVML_SUCCESS

    def nvmlGpmSampleAlloc(self, sample):
        return NVML_SUCCESS

    def nvmlGpmSampleGet(self, device, sample):
        return NVML_SUCCESS

    def nvmlGpmMetricsGet(self, query):
        assert (query._obj.version, query._obj.metrics[0].metricId) == (1, pynvml.NVML_GPM_METRIC_SM_UTIL)
        query._obj.metrics[0].value = self.sm_activity
        return NVML_SUCCESS


def _fill(count, array, entries, if_none):
    count._obj.value = len(entries)
    if array is None:
        return NVML_ERROR_INSUFFICIENT_SIZE if entries else if_none
    for struct, entry in zip(array, entries, strict=False):
        for name, value in entry.items():
            setattr(struct, name, value)
    return NVML_SUCCESS
