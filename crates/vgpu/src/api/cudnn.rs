//! cuDNN: attention and convolution through its graph interface, and batch normalisation.
//!
//! The size of a workspace depends on the engine that the real library picks, so it is taken as 0.

use std::ffi::c_int;

use crate::{
    abi::{Handle, Out, new_handle, new_library_handle},
    error::{Error, Result},
    probe,
};

// `cudnnBackendAttributeName_t`.
const HEURISTIC_RESULTS: c_int = 202;
const CONFIG_ENGINE: c_int = 300;
const CONFIG_KNOB_CHOICES: c_int = 302;
const CONFIG_WORKSPACE_SIZE: c_int = 303;
const CONFIG_SHARED_MEMORY: c_int = 304;
const PLAN_WORKSPACE_SIZE: c_int = 402;
const GRAPH_ENGINE_COUNT: c_int = 802;
const ENGINE_INDEX: c_int = 1301;
const ENGINE_KNOBS: c_int = 1302;
const ENGINE_NUMERICAL_NOTES: c_int = 1303;
const ENGINE_BEHAVIOUR_NOTES: c_int = 1305;

pub fn status(result: Result) -> c_int {
    match result {
        Ok(()) => 0,
        Err(Error::NotSupported) => 3000,
        Err(_) => 2000,
    }
}

fn no_workspace() -> usize {
    let message = "cuDNN's workspaces are taken as empty. A real card adds scratch space during convolutions \
                   and cuDNN attention; it was 0.5% of the peak on ResNet-101.";
    probe::estimated(message);
    0
}

exports! { status;
    fn cudnnCreate(handle: Out<Handle>) {
        handle.set(new_library_handle())
    }

    fn cudnnGetStream(_handle: Handle, stream: Out<Handle>) {
        stream.set(0)
    }

    fn cudnnCreateTensorDescriptor | cudnnCreateFilterDescriptor | cudnnCreateConvolutionDescriptor
        | cudnnCreateActivationDescriptor(descriptor: Out<Handle>) {
        descriptor.set(new_handle())
    }

    fn cudnnBackendCreateDescriptor(_kind: c_int, descriptor: Out<Handle>) {
        descriptor.set(new_handle())
    }

    /// There is one engine, with no knobs and no notes. An array of descriptors comes already filled.
    fn cudnnBackendGetAttribute(
        _descriptor: Handle, attribute: c_int, _kind: c_int, room: i64, count: Out<i64>, values: Out<i64>
    ) {
        let value = match attribute {
            CONFIG_KNOB_CHOICES | ENGINE_KNOBS | ENGINE_NUMERICAL_NOTES | ENGINE_BEHAVIOUR_NOTES => {
                count.offer(0);
                return Ok(());
            }
            HEURISTIC_RESULTS | CONFIG_ENGINE => None,
            CONFIG_WORKSPACE_SIZE | PLAN_WORKSPACE_SIZE => Some(no_workspace() as i64),
            CONFIG_SHARED_MEMORY | ENGINE_INDEX => Some(0),
            // For some shapes of attention the frontend picks an engine by a fixed number.
            GRAPH_ENGINE_COUNT => Some(128),
            _ => return probe::uncovered(&format!("cudnnBackendGetAttribute for the attribute {attribute}")),
        };
        count.offer(1);
        match value.filter(|_| room > 0) {
            Some(value) if attribute == CONFIG_SHARED_MEMORY => values.narrow().set(value as i32),
            Some(value) => values.set(value),
            None => Ok(()),
        }
    }

    fn cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
        _handle: Handle, _mode: c_int, _operations: c_int, _x: Handle, _z: Handle, _y: Handle, _scale: Handle,
        _activation: Handle, size: Out<usize>
    ) {
        size.set(no_workspace())
    }

    fn cudnnGetBatchNormalizationBackwardExWorkspaceSize(
        _handle: Handle, _mode: c_int, _operations: c_int, _x: Handle, _y: Handle, _dy: Handle, _dz: Handle,
        _dx: Handle, _scale: Handle, _activation: Handle, size: Out<usize>
    ) {
        size.set(no_workspace())
    }

    fn cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
        _handle: Handle, _mode: c_int, _operations: c_int, _activation: Handle, _x: Handle, size: Out<usize>
    ) {
        size.set(no_workspace())
    }
}

kernels!("cudnn" [
    BackendExecute BatchNormalizationBackwardEx BatchNormalizationForwardInference
    BatchNormalizationForwardTrainingEx
]);

nothing_to_do!("cudnn" [
    Destroy SetStream BackendDestroyDescriptor BackendFinalize BackendSetAttribute
    SetActivationDescriptor SetConvolutionGroupCount SetConvolutionMathType SetConvolutionNdDescriptor
    SetFilterNdDescriptor SetTensorNdDescriptor
]);
nothing_to_do!("cudnnDestroy" [Activation Convolution CTCLoss Dropout Filter SpatialTransformer] x [
    Descriptor
]);

// CTC loss, grid sampling, pooling, and the convolutions of cuDNN 7.
uncovered!(status; "cudnnCreate" [CTCLoss Pooling SpatialTransformer] x [Descriptor]);
uncovered!(status; "cudnn" [
    GetFilterNdDescriptor
    CTCLoss CTCLoss_v8 GetCTCLossWorkspaceSize GetCTCLossWorkspaceSize_v8 SetCTCLossDescriptorEx
    SetCTCLossDescriptor_v9 SetSpatialTransformerNdDescriptor PoolingForward SetPooling2dDescriptor
]);
uncovered!(status; "cudnnSpatialTf" [GridGenerator Sampler] x [Forward Backward]);
uncovered!(status; "cudnnConvolution" [Forward BackwardData BackwardFilter BiasActivationForward]);
uncovered!(status; "cudnnFindConvolution" [Forward BackwardData BackwardFilter] x [AlgorithmEx]);
uncovered!(status; "cudnnGetConvolution" [Forward BackwardData BackwardFilter] x [Algorithm_v7 WorkspaceSize]);
