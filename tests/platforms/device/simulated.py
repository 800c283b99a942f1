"""Builds simulated.cpp, and gives this process the devices cuda:0, cuda:1, sim:0 and sim:1.

`sim` stands for an accelerator from another package. The two kinds share their streams. Autograd on
`cuda`, CUDA's own kernels and speed are not simulated, and the generators are the CPU's. `like_mps`
and `like_nccl` add the rules of those.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

SOURCE = Path(__file__).with_suffix(".cpp")
BUILT = SOURCE.parents[3] / "build" / "device"
TORCH = "2.13"  # whose C++ interfaces the source is written against
DEVICES = 2
counters = None  # once it has started


class Counters(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "used",  # bytes on the devices
            "peak",
            "limit",  # beyond which an allocation fails
            "pinned",  # bytes on the host
            "waits",  # of the host for a device
            "pending",  # jobs that are queued
            "failed_call",  # an error that the next kernel will report
            "host_alignment",  # that a copy to the host demands
        )
    )


def obstacle():
    """Why it cannot start here, if there is a reason."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated device needs Linux and g++"
    if torch.backends.cuda.is_built() or not torch.__version__.startswith(f"{TORCH}."):
        return f"the simulated device needs a CPU build of torch {TORCH}, not {torch.__version__}"
    return None


def start():
    global counters
    torch.utils.rename_privateuse1_backend("sim")
    library = ctypes.CDLL(str(_built()))
    counters = Counters.in_dll(library, "counters")
    _add_backend()
    _add_cuda(library)


@contextlib.contextmanager
def like_mps():
    """Copies from `sim` block, and need host addresses that are aligned to 4 bytes."""
    counters.host_alignment = 4
    try:
        with (
            mock.patch(
                "tensorkeep.frameworks.torch.accelerators.queues_copies", return_value=False
            ),
            mock.patch("tensorkeep.frameworks.torch.transfers.queues_copies", return_value=False),
        ):
            yield
    finally:
        counters.host_alignment = 1


@contextlib.contextmanager
def like_nccl():
    """Gloo moves only the GPU's memory, and receives only from a rank that is named."""
    from torch.distributed import _functional_collectives as functional

    isend, irecv = dist.isend, dist.irecv

    def on_host(tensor):
        if not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")
        return tensor.cpu()

    def receive(tensor, src=None, group=None):
        if src is None:
            raise NotImplementedError("ProcessGroupNCCL does not support recvAnysource")
        irecv(arrived := on_host(tensor), src, group).wait()
        tensor.copy_(arrived)
        return src

    def gather(tensor, gather_dim, group):
        parts = [on_host(tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, on_host(tensor))
        return torch.cat(parts, gather_dim).to(tensor.device)

    with (
        mock.patch.multiple(
            dist,
            get_backend_config=lambda group=None: "cuda:nccl",
            isend=lambda tensor, **options: isend(on_host(tensor), **options),
            irecv=lambda *a, **options: SimpleNamespace(wait=lambda: receive(*a, **options)),
            recv=receive,
        ),
        mock.patch.object(functional, "all_gather_single", gather),
    ):
        yield


def _built():
    version = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = BUILT / f"simulated-{version}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        home, draft = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
        compiling = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", SOURCE]
        linking = [f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-o", draft]
        subprocess.run([*compiling, *linking], check=True)
        draft.replace(library)
    return library


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None or index < 0 else index


def _exchange(index):
    return torch._C._accelerator_exchangeDevice(index) if index >= 0 else -1


@contextlib.contextmanager
def _on(device):
    before = _exchange(_index(device))
    try:
        yield
    finally:
        _exchange(before)


_COMMON = {
    "is_available": lambda: True,
    "device_count": lambda: DEVICES,
    "current_device": _index,
    "set_device": lambda device: _exchange(_index(device)),
    "current_stream": lambda device=None: torch.accelerator.current_stream(_index(device)),
    "set_stream": torch.accelerator.set_stream,
    "synchronize": lambda device=None: torch.accelerator.synchronize(_index(device)),
    "is_current_stream_capturing": lambda: False,
}


def _add_backend():
    generators = [torch.Generator() for _ in range(DEVICES)]
    module = SimpleNamespace(
        **_COMMON,
        device=_on,
        default_generators=generators,
        _lazy_init=lambda: None,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        get_rng_state=lambda device=None: generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[_index(device)].set_state(state),
    )
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def _gru_cell(from_input, from_hidden, hidden, input_bias=0, hidden_bias=0):
    """A kernel that the CPU lacks, and that a test's model uses."""
    given, kept = (from_input + input_bias).chunk(3, 1), (from_hidden + hidden_bias).chunk(3, 1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    new = (given[2] + reset * kept[2]).tanh()
    return new + update * (hidden - new), hidden.new_empty(0)


def _add_cuda(library):
    """torch.cuda keeps its own code for starting lazily and for its generators."""
    started_in = []
    torch._C._cuda_getDeviceCount = lambda: DEVICES
    torch._C._cuda_init = lambda: started_in.append(os.getpid())
    library.host_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    library.host_unregister.argtypes = [ctypes.c_void_p]
    vars(torch.cuda).update(
        _COMMON,
        _cudart=SimpleNamespace(
            cudaHostRegister=library.host_register, cudaHostUnregister=library.host_unregister
        ),
        _is_compiled=lambda: False,  # or torch would import more of its CUDA bindings
        get_device_name=lambda device=None: "a simulated device",
        _exchange_device=_exchange,
        _maybe_exchange_device=_exchange,
        _is_in_bad_fork=lambda: started_in not in ([], [os.getpid()]),
        default_generators=tuple(torch.Generator() for _ in range(DEVICES)),
    )
    vars(torch.cuda.random).update(device_count=torch.cuda.device_count, current_device=_index)
    torch.backends.cudnn.enabled = False
    torch.library.impl("aten::_thnn_fused_gru_cell", "CUDA", _gru_cell)

    def storage(cls, *size, new=torch.UntypedStorage.__new__, **options):
        """A CPU build's own constructor refuses CUDA."""
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return new(cls, *size, **options)
        return torch.empty(size or 0, dtype=torch.uint8, **options).untyped_storage()

    torch.UntypedStorage.__new__ = staticmethod(storage)
