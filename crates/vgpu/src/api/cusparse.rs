//! cuSPARSE: products of a sparse matrix with a dense one, and the conversions that they need.
//!
//! Only the real library can compute the size of a workspace, so it is taken as 0.

use vramscope_protocol::fact::Fact;

use super::solvers::status;
use crate::probe;

constructors!(status, new_library_handle; "cusparse" [Create]);
constructors!(status, new_handle; "cusparseCreate" [Coo Csr DnMat DnVec]);
constructors!(status, new_handle; "cusparse" [SpSM SpSV] x [_createDescr]);

fn no_workspace() {
    probe::report_once(Fact::EmptySparseWorkspaces);
}

zeroing!(no_workspace(); [_ _ _ _ _ _] (size: usize) "cusparseX" [coosort csrsort] x [_bufferSizeExt]);
zeroing!(no_workspace(); [_ _ _ _ _ _ _ _ _] (size: usize) "cusparse" [SpMV SpSV] x [_bufferSize]);
zeroing!(no_workspace(); [_ _ _ _ _ _ _ _ _ _] (size: usize) "cusparse" [SDDMM SpMM SpSM] x [_bufferSize]);

kernels!("cusparse" [SDDMM SpMM SpMV SpSM_solve SpSV_solve CreateIdentityPermutation]);
kernels!("cusparseX" [coo2csr coosortByRow csr2coo csrsort]);
kernels!("cusparse" [S D C Z] x [bsrmm bsrmv]);

stream_setters!("cusparse"[SetStream]);
no_ops!("cusparse" [
    Destroy DestroyDnMat DestroyDnVec DestroySpMat SetPointerMode SpMatSetAttribute CsrSetPointers
    CooSetStridedBatch CsrSetStridedBatch DnMatSetStridedBatch
    SDDMM_preprocess SpSM_analysis SpSM_destroyDescr SpSV_analysis SpSV_destroyDescr
]);

// The size of a sum or a product of two sparse matrices depends on where their elements are.
unsupported!(status; "cusparse" [SpGEMM_workEstimation Xcsrgeam2Nnz]);
unsupported!(status; "cusparse" [S D C Z] x [csrgeam2_bufferSizeExt bsrsm2_bufferSize bsrsv2_bufferSize]);
