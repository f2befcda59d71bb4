"""A worker whose inference raises a simulated CUDA error after warm-up."""

from memorability_core.logs import configure_logs
from memorability_core.settings import Settings
from memorability_worker import service
from memorability_worker.runtimes.openvino_runner import OpenvinoRunner


def raise_cuda_error(runner, batch):
    raise RuntimeError("CUDA error: device-side assert triggered\nFor debugging consider ...")


class FaultyDeviceConsumer(service.Consumer):
    """Consumer that patches `OpenvinoRunner` to raise a CUDA error before it consumes any job."""

    def run(self):
        OpenvinoRunner.__call__ = raise_cuda_error
        return super().run()


if __name__ == "__main__":
    service.Consumer = FaultyDeviceConsumer
    configure_logs("worker", "info")
    service.run_worker(Settings(device="cpu"))
