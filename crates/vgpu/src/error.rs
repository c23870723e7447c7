use crate::constants::*;

/// Each error has the number that the runtime and the driver return. The other libraries translate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Error {
    InvalidValue = CUDA_ERROR_INVALID_VALUE,
    OutOfMemory = CUDA_ERROR_OUT_OF_MEMORY,
    /// The process was forked from one that had used CUDA.
    NotInitialized = CUDA_ERROR_NOT_INITIALIZED,
    NoDevice = CUDA_ERROR_NO_DEVICE,
    InvalidDevice = CUDA_ERROR_INVALID_DEVICE,
    InvalidHandle = CUDA_ERROR_INVALID_HANDLE,
    IllegalState = CUDA_ERROR_ILLEGAL_STATE,
    NotFound = CUDA_ERROR_NOT_FOUND,
    /// The answer to a query, and no failure.
    NotReady = CUDA_ERROR_NOT_READY,
    AlreadyRegistered = CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
    NotRegistered = CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
    NotSupported = CUDA_ERROR_NOT_SUPPORTED,
    CaptureUnsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CaptureInvalidated = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    /// Another rank has ended. Only NCCL returns this, as `ncclRemoteError`.
    PeerGone = CUDA_ERROR_UNKNOWN,
}

pub type Result<T = ()> = std::result::Result<T, Error>;
