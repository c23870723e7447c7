//! The libraries that are not covered. Nothing in them works without the handle that these would make.

use std::ffi::c_int;

use crate::error::Result;

/// In each of these libraries, 1 is a failure to start.
fn status(result: Result) -> c_int {
    result.is_err().into()
}

uncovered!(status; "" [
    cufftCreate curandCreateGenerator cusolverDnCreate cusparseCreate cusparseLtInit
    ncclGetUniqueId ncclCommInitAll ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable
]);
