"""Each status of CUDA's libraries, in their own words and as each caller passes it on."""

import ctypes
from importlib.metadata import distributions

import pytest
import torch
import torch.distributed as dist

from megatron_ntp.health.error_reports import error_report

TE = "/TransformerEngine/transformer_engine/common/gemm/cublaslt_gemm.cu:42 in function gemm: "
TORCH_HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
NCCL = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, {}, NCCL version 2.28"

# By the numbers in driver_types.h, cublas_api.h, cudnn_graph.h and nccl.h.
CUDA_HARDWARE = {3, 46, 100, 214, 220, 226, 802, 999}
CUDA_STICKY = {53, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 911}
CUDA = {"memory": {2}, "device": CUDA_HARDWARE | CUDA_STICKY}
CUBLAS = {"memory": {3}, "device": {1, 11, 13, 14}}
CUDNN = {"memory": {4003, 4004}, "device": {1001, 4000, 5000, 5001, 5002, 5003, 5004}}
LOST_PEER = {"communication": {1, 2, 3, 6, 7}}


@pytest.fixture(scope="module")
def texts():
    packages = (each for each in distributions() if each.name.startswith("nvidia"))
    files = [file for package in packages for file in package.files]

    def read(library, function):
        if not (paths := [f.locate() for f in files if f.name.startswith(f"lib{library}.so")]):
            pytest.skip(f"this torch came without lib{library}")
        describe = getattr(ctypes.CDLL(paths[0]), function)
        describe.restype = ctypes.c_char_p
        known = (code for code in range(1, 6000) if describe(code) != describe(6000))
        return {code: describe(code).decode() for code in known}

    return read


def kind(error):
    return error_report(error, rank=0).kind


def assert_kinds(texts, error_type, form, expected):
    found = {}
    for code, text in texts.items():
        found.setdefault(kind(error_type(form.format(text))), set()).add(code)
    assert found.pop("error"), "some statuses are bugs"
    assert found == expected


@pytest.mark.parametrize(
    ("error_type", "form"),
    [
        (torch.AcceleratorError, "CUDA error: {}" + TORCH_HINT),
        (RuntimeError, "CUDA driver error: {}"),
        (RuntimeError, TE + "CUDA Error: {}"),
        (RuntimeError, "Triton Error [CUDA]: {}"),
    ],
)
def test_cuda(texts, error_type, form):
    assert_kinds(texts("cudart", "cudaGetErrorString"), error_type, form, CUDA)


@pytest.mark.parametrize(
    ("function", "form"),
    [
        ("cublasGetStatusName", "CUDA error: {} when calling `cublasGemmEx(handle, opa, opb)`"),
        ("cublasGetStatusString", TE + "cuBLAS Error: {}"),
    ],
)
def test_cublas(texts, function, form):
    assert_kinds(texts("cublas", function), RuntimeError, form, CUBLAS)


@pytest.mark.parametrize("form", ["cuDNN error: {}", TE + "cuDNN Error: {}. For more information"])
def test_cudnn(texts, form):
    assert_kinds(texts("cudnn", "cudnnGetErrorString"), RuntimeError, form, CUDNN)


@pytest.mark.parametrize(
    ("error_type", "form"), [(dist.DistBackendError, NCCL), (RuntimeError, TE + "NCCL Error: {}")]
)
def test_nccl(texts, error_type, form):
    assert_kinds(texts("nccl", "ncclGetErrorString"), error_type, form, LOST_PEER)


@pytest.mark.parametrize(
    ("warning", "expected"),
    [
        ("Cuda failure 2 'out of memory'", "memory"),
        ("Failed to CUDA calloc 10485760 bytes", "memory"),
        ("Failed to CUDA calloc async 608 bytes", "memory"),
        ("Failed to CUDA host alloc 4096 bytes", "memory"),
        (
            "Failed to bind NVLink SHARP (NVLS) Multicast memory : CUDA error 2 'out of memory'",
            "communication",
        ),
        ("Cuda failure 'unspecified launch failure'", "device"),
        ("Cuda failure 1 'invalid argument'", "communication"),  # a dead peer's memory handle
    ],
)
def test_nccls_last_warning_says_what_its_cuda_error_was(warning, expected):
    status = NCCL.format("unhandled cuda error (run with NCCL_DEBUG=INFO for details)")
    text = (
        f"{status}\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{warning}"
    )
    assert kind(dist.DistBackendError(text)) == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("No CUDA GPUs are available"), "device"),
        (RuntimeError("CUDA unknown error - this may be due to an incorrectly set up"), "device"),
        (RuntimeError("CUDA driver initialization failed, you might not have a CUDA"), "device"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to"), "memory"),
        (dist.DistBackendError("NCCL communicator was aborted on rank 3. "), "communication"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed"), "communication"),
        (RuntimeError(TE + "Assertion failed: lda % 16 == 0. Unsupported shape"), "error"),
        (RuntimeError(TE + "cuDNN Error: No execution plans support the graph."), "error"),
        (AssertionError("Gloo process groups are needed for this checkpoint format"), "error"),
        (ValueError("the tokenizer gave an unknown error"), "error"),
    ],
)
def test_other_errors(error, expected):
    assert kind(error) == expected
