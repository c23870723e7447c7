//! Numbers from NVIDIA's headers, under NVIDIA's names.
//!
//! `tests/test_constants.py` compiles every line of this file against the headers that come with torch.
//! NVML's header is not among those, so its numbers and structs come from `nvml-wrapper-sys`.

#![allow(non_upper_case_globals)]

use std::ffi::c_int;

// `CUresult`. The runtime's `cudaError_t` has the same numbers for these.
pub const CUDA_SUCCESS: c_int = 0;
pub const CUDA_ERROR_INVALID_VALUE: c_int = 1;
pub const CUDA_ERROR_OUT_OF_MEMORY: c_int = 2;
pub const CUDA_ERROR_NOT_INITIALIZED: c_int = 3;
pub const CUDA_ERROR_NO_DEVICE: c_int = 100;
pub const CUDA_ERROR_INVALID_DEVICE: c_int = 101;
pub const CUDA_ERROR_INVALID_HANDLE: c_int = 400;
pub const CUDA_ERROR_ILLEGAL_STATE: c_int = 401;
pub const CUDA_ERROR_NOT_FOUND: c_int = 500;
pub const CUDA_ERROR_NOT_READY: c_int = 600;
pub const CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: c_int = 712;
pub const CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED: c_int = 713;
pub const CUDA_ERROR_NOT_SUPPORTED: c_int = 801;
pub const CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: c_int = 900;
pub const CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: c_int = 901;
pub const CUDA_ERROR_UNKNOWN: c_int = 999;

// `CUdevice_attribute`. The runtime's `cudaDeviceAttr` has the same numbers.
pub const CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 1;
pub const CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: c_int = 2;
pub const CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: c_int = 3;
pub const CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: c_int = 4;
pub const CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: c_int = 5;
pub const CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: c_int = 6;
pub const CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: c_int = 7;
pub const CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: c_int = 8;
pub const CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: c_int = 9;
pub const CU_DEVICE_ATTRIBUTE_WARP_SIZE: c_int = 10;
pub const CU_DEVICE_ATTRIBUTE_MAX_PITCH: c_int = 11;
pub const CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: c_int = 12;
pub const CU_DEVICE_ATTRIBUTE_CLOCK_RATE: c_int = 13;
pub const CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: c_int = 14;
pub const CU_DEVICE_ATTRIBUTE_GPU_OVERLAP: c_int = 15;
pub const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
pub const CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: c_int = 19;
pub const CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_WIDTH: c_int = 21;
pub const CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS: c_int = 31;
pub const CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: c_int = 33;
pub const CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: c_int = 36;
pub const CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: c_int = 37;
pub const CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: c_int = 38;
pub const CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: c_int = 39;
pub const CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT: c_int = 40;
pub const CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: c_int = 41;
pub const CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LAYERED_WIDTH: c_int = 42;
pub const CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: c_int = 50;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub const CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_MIPMAPPED_WIDTH: c_int = 77;
pub const CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED: c_int = 78;
pub const CU_DEVICE_ATTRIBUTE_GLOBAL_L1_CACHE_SUPPORTED: c_int = 79;
pub const CU_DEVICE_ATTRIBUTE_LOCAL_L1_CACHE_SUPPORTED: c_int = 80;
pub const CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: c_int = 81;
pub const CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: c_int = 82;
pub const CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY: c_int = 83;
pub const CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO: c_int = 87;
pub const CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: c_int = 89;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED: c_int = 90;
pub const CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: c_int = 91;
pub const CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH: c_int = 95;
pub const CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;
pub const CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED: c_int = 99;
pub const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_int = 102;
pub const CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: c_int = 106;
pub const CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: c_int = 111;
pub const CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH: c_int = 120;
pub const CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: c_int = 132;

pub const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_int = 1;
pub const CU_MULTICAST_GRANULARITY_RECOMMENDED: c_int = 1;

// The rest of the driver.
pub const CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 0;
pub const CU_FUNC_ATTRIBUTE_NUM_REGS: c_int = 4;
pub const CU_FUNC_ATTRIBUTE_PTX_VERSION: c_int = 5;
pub const CU_FUNC_ATTRIBUTE_BINARY_VERSION: c_int = 6;
pub const CU_GET_PROC_ADDRESS_SUCCESS: c_int = 0;
pub const CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND: c_int = 1;
pub const CU_POINTER_ATTRIBUTE_DEVICE_POINTER: c_int = 3;
pub const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_int = 11;
pub const CU_POINTER_ATTRIBUTE_RANGE_SIZE: c_int = 12;
pub const CU_TENSOR_MAP_NUM_QWORDS: usize = 16;

// The runtime.
pub const CUDA_IPC_HANDLE_SIZE: usize = 64;
pub const cudaMemPoolAttrReservedMemCurrent: c_int = 5;
pub const cudaMemPoolAttrReservedMemHigh: c_int = 6;
pub const cudaMemPoolAttrUsedMemCurrent: c_int = 7;
pub const cudaMemPoolAttrUsedMemHigh: c_int = 8;
pub const cudaCpuDeviceId: c_int = -1;
pub const cudaInvalidDeviceId: c_int = -2;
pub const cudaMemLocationTypeDevice: c_int = 1;
pub const cudaMemoryTypeUnregistered: c_int = 0;
pub const cudaMemoryTypeHost: c_int = 1;
pub const cudaMemoryTypeDevice: c_int = 2;
pub const cudaStreamCaptureModeGlobal: c_int = 0;
pub const cudaStreamCaptureStatusNone: c_int = 0;
pub const cudaStreamCaptureStatusActive: c_int = 1;
pub const cudaStreamCaptureStatusInvalidated: c_int = 2;

// cuBLAS.
pub const CUBLAS_STATUS_SUCCESS: c_int = 0;
pub const CUBLAS_STATUS_INVALID_VALUE: c_int = 7;
pub const CUBLAS_STATUS_NOT_SUPPORTED: c_int = 15;
pub const CUBLAS_DEFAULT_MATH: c_int = 0;
pub const CUBLAS_POINTER_MODE_HOST: c_int = 0;

// cuSOLVER.
pub const CUSOLVER_STATUS_SUCCESS: c_int = 0;
pub const CUSOLVER_STATUS_NOT_INITIALIZED: c_int = 1;

// cuDNN.
pub const CUDNN_STATUS_SUCCESS: c_int = 0;
pub const CUDNN_STATUS_BAD_PARAM: c_int = 2000;
pub const CUDNN_STATUS_NOT_SUPPORTED: c_int = 3000;
pub const CUDNN_DATA_FLOAT: c_int = 0;
pub const CUDNN_DATA_DOUBLE: c_int = 1;
pub const CUDNN_DATA_HALF: c_int = 2;
pub const CUDNN_DATA_BFLOAT16: c_int = 9;
pub const CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH: c_int = 201;
pub const CUDNN_ATTR_ENGINEHEUR_RESULTS: c_int = 202;
pub const CUDNN_ATTR_ENGINECFG_ENGINE: c_int = 300;
pub const CUDNN_ATTR_ENGINECFG_KNOB_CHOICES: c_int = 302;
pub const CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE: c_int = 303;
pub const CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED: c_int = 304;
pub const CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG: c_int = 401;
pub const CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE: c_int = 402;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W: c_int = 703;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X: c_int = 704;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y: c_int = 705;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W: c_int = 709;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX: c_int = 710;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY: c_int = 711;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW: c_int = 715;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X: c_int = 716;
pub const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY: c_int = 717;
pub const CUDNN_ATTR_OPERATIONGRAPH_OPS: c_int = 801;
pub const CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT: c_int = 802;
pub const CUDNN_ATTR_TENSOR_DATA_TYPE: c_int = 901;
pub const CUDNN_ATTR_TENSOR_DIMENSIONS: c_int = 902;
pub const CUDNN_ATTR_TENSOR_STRIDES: c_int = 903;
pub const CUDNN_ATTR_ENGINE_OPERATION_GRAPH: c_int = 1300;
pub const CUDNN_ATTR_ENGINE_GLOBAL_INDEX: c_int = 1301;
pub const CUDNN_ATTR_ENGINE_KNOB_INFO: c_int = 1302;
pub const CUDNN_ATTR_ENGINE_NUMERICAL_NOTE: c_int = 1303;
pub const CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE: c_int = 1305;
pub const CUDNN_ATTR_OPERATION_REDUCTION_XDESC: c_int = 1610;
pub const CUDNN_ATTR_OPERATION_REDUCTION_YDESC: c_int = 1611;
pub const CUDNN_RNN_RELU: c_int = 0;
pub const CUDNN_RNN_TANH: c_int = 1;
pub const CUDNN_LSTM: c_int = 2;
pub const CUDNN_GRU: c_int = 3;
pub const CUDNN_UNIDIRECTIONAL: c_int = 0;
pub const CUDNN_FWD_MODE_INFERENCE: c_int = 0;

// NCCL.
pub const NCCL_UNIQUE_ID_BYTES: usize = 128;
pub const ncclSuccess: c_int = 0;
pub const ncclUnhandledCudaError: c_int = 1;
pub const ncclInvalidUsage: c_int = 5;
pub const ncclRemoteError: c_int = 6;
pub const ncclSum: c_int = 0;
pub const ncclProd: c_int = 1;
pub const ncclMax: c_int = 2;
pub const ncclMin: c_int = 3;
pub const ncclAvg: c_int = 4;
pub const ncclInt8: c_int = 0;
pub const ncclUint8: c_int = 1;
pub const ncclInt32: c_int = 2;
pub const ncclUint32: c_int = 3;
pub const ncclInt64: c_int = 4;
pub const ncclUint64: c_int = 5;
pub const ncclFloat16: c_int = 6;
pub const ncclFloat32: c_int = 7;
pub const ncclFloat64: c_int = 8;
pub const ncclBfloat16: c_int = 9;
