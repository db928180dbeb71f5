"""Makes one GPU stand for several, so that real NCCL and vLLM's tensor parallelism can be tested.

    PYTHONPATH=THIS_FOLDER:$PYTHONPATH CUDA_VISIBLE_DEVICES=0,1,2,3 dispatch_job ...

NCCL refuses two ranks on one GPU of one host, so each process claims a host of its own, and the
ranks talk through loopback sockets. Every rank and worker is then put on device 0. This shows
whether collectives are right. It says nothing of speed, NVLink, or devices other than 0.
"""

import importlib.machinery
import os
import sys


def put_shards_on_one_gpu(arg_utils):
    finish = arg_utils.EngineArgs.__post_init__

    def __post_init__(self):
        if self.tensor_parallel_size > 1:
            self.distributed_executor_backend, self.disable_custom_all_reduce = "mp", True
            self._resolve_device_ids = lambda: [0] * self.tensor_parallel_size
        finish(self)

    arg_utils.EngineArgs.__post_init__ = __post_init__


class AfterImport:
    def find_spec(self, name, path, target=None):
        if name != "vllm.engine.arg_utils":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), put_shards_on_one_gpu(module))
        return spec


os.environ.update(
    NCCL_HOSTID=f"process-{os.getpid()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
)
if "RANK" in os.environ:
    os.environ.update(CUDA_VISIBLE_DEVICES="0", LOCAL_RANK="0")
elif "VLLM_PORT" in os.environ:
    os.environ.update(CUDA_VISIBLE_DEVICES="0", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    sys.meta_path.insert(0, AfterImport())
