/// The runtime and the driver give these errors the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidHandle = 400,
    IllegalState = 401,
    NotFound = 500,
    /// Another rank has ended. Only NCCL gives it, under a number of its own.
    PeerGone = 704,
    NotSupported = 801,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
}

pub type Result<T = ()> = std::result::Result<T, Error>;
