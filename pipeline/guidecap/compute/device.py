"""Select the device and the precision, and control determinism on them."""

import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from guidecap.base.errors import UserError
from guidecap.base.progress import log_message
from guidecap.compute import process
from guidecap.compute.kernels import AVX512, has_cpu_feature

NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
MPS_OUT_OF_MEMORY = "MPS backend out of memory"  # raised as a plain RuntimeError
_rng_lock = threading.RLock()


def find_device() -> torch.device:
    """Return the device in GUIDECAP_DEVICE, otherwise CUDA if it is available, otherwise the CPU.

    The device is a setting of the machine, so it is not a DVC parameter.
    """
    device_name = os.environ.get("GUIDECAP_DEVICE")
    if not device_name:
        device_name = "cuda" if torch.cuda.is_available() else _fall_back_to_cpu()
    if device_name == "cuda":
        device_name += ":" + os.environ.get("LOCAL_RANK", "0")  # torchrun starts one process per GPU
    try:
        test_tensor = torch.ones(1, device=device_name)
        (test_tensor + test_tensor).item()  # allocation succeeds even if torch has no kernels for the GPU
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        hint_prefix = f"{_format_cuda_hint()}, or set" if device_name.startswith("cuda") else "Set"
        raise UserError(
            f"The device {device_name} cannot be used: {reason}", hint=f"{hint_prefix} GUIDECAP_DEVICE=cpu."
        ) from None
    if test_tensor.is_cuda and process.is_standalone:
        # By default, an embedding's gradient is summed in a nondeterministic order.
        torch.use_deterministic_algorithms(True, warn_only=True)
    return test_tensor.device


@cache
def _fall_back_to_cpu() -> str:
    """Return "cpu". Log a message, once, if the machine has a GPU that torch cannot use."""
    is_gpu_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if process.is_standalone and NVIDIA_DRIVER.exists() and not is_gpu_hidden:
        log_message(f"Using the CPU, since torch cannot use this machine's GPU. {_format_cuda_hint()}.")
    return "cpu"


def _format_cuda_hint() -> str:
    if not torch.version.cuda:
        return "Install a build of torch with CUDA"
    architectures = torch.cuda.get_arch_list()
    gpu_requirement = f" and a GPU of {architectures[0]} or later" if architectures else ""
    return (
        f"This torch needs a driver for CUDA {torch.version.cuda}{gpu_requirement}. "
        "Update the driver, or install a build of torch for an older CUDA"
    )


def find_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve `precision`. `auto` is bfloat16 only if it is native: emulation is slower than float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        supports_bfloat16 = device.type == "cpu" and AVX512 and has_cpu_feature("avx512_bf16")
    return torch.bfloat16 if supports_bfloat16 else torch.float32


def describe_hardware(device: torch.device) -> str:
    """Describe what determines floating-point rounding on `device`, besides the code and the precision."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_name(device)
    else:
        capability = torch.backends.cpu.get_cpu_capability()
        if has_cpu_feature("amx_tile"):
            capability += "+AMX"
    return f"{device.type} {platform.machine()} {capability} torch {torch.__version__}"


def retry_with_smaller_batch[T](run_batch: Callable[[int], T], batch_size: int) -> tuple[T, int]:
    """Halve `batch_size` until `run_batch(batch_size)` fits in GPU memory. Return the result and size."""
    while True:
        try:
            return run_batch(batch_size), batch_size
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or MPS_OUT_OF_MEMORY in str(error)):
                raise
            if batch_size == 1:
                raise UserError(
                    "The GPU has too little free memory for a batch size of 1",
                    hint="Free GPU memory, or set GUIDECAP_DEVICE=cpu.",
                ) from None
        batch_size //= 2
        log_message(f"The GPU is out of memory: retrying with a batch size of {batch_size}.")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Compute matrix products in `dtype` from float32 weights. float32 disables an enclosing autocast."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


@contextmanager
def use_exact_convolutions(device: torch.device) -> Iterator[None]:
    """Make cuDNN deterministic, and stop it from rounding float32 to TF32, which has a 10-bit mantissa.

    `cudnn.flags` is unusable: it reads `allow_tf32`, which raises once a host program sets `fp32_precision`.
    """
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    previous_settings = (cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision)
    cudnn.benchmark = False
    cudnn.deterministic = True
    cudnn.conv.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision = previous_settings


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Replace `cudnn.flags(enabled=False)`, which fails as `use_exact_convolutions` describes."""
    cudnn: Any = torch.backends.cudnn
    was_enabled = cudnn.enabled
    cudnn.enabled = False
    try:
        yield
    finally:
        cudnn.enabled = was_enabled


def use_deterministic_attention(device: torch.device) -> AbstractContextManager[object]:
    """Select the attention kernel whose backward pass is deterministic on CUDA.

    The fused kernels are deterministic only without `warn_only`, which would reject some custom decoders.
    """
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else nullcontext()


def format_precision(device: torch.device, dtype: torch.dtype) -> str:
    """Format `dtype` and `device` as metrics/train.json records them, such as `bfloat16 on cuda`."""
    return f"{str(dtype).removeprefix('torch.')} on {device.type}"


@contextmanager
def fork_rng_state() -> Iterator[None]:
    """Restore torch's CPU generator after the block. All threads share it, so this holds a lock."""
    with _rng_lock, torch.random.fork_rng(devices=[]):
        yield
