//! cuDNN: attention and convolution through its graph interface, and batch normalisation.
//!
//! The size of a workspace depends on the engine that the real library picks. Those of convolutions and
//! attention are estimated, and batch normalisation's is taken as 0.

use std::ffi::c_int;

use vramscope_protocol::fact::Fact;
use vramscope_report::Bytes;

use crate::{
    abi::{Handle, Out, new_handle},
    config,
    constants::*,
    error::{Error, Result},
    global::Global,
    probe,
    workspaces::{Descriptors, Operand, Operation, Workspace},
};

/// For some shapes of attention, cuDNN's frontend picks an engine by a fixed index, which must be below this.
const ENGINE_COUNT: i64 = 128;
/// What every plan for attention asks for.
const ATTENTION_BYTES: u64 = 256;

pub fn status(result: Result) -> c_int {
    match result {
        Ok(()) => CUDNN_STATUS_SUCCESS,
        Err(Error::NotSupported) => CUDNN_STATUS_NOT_SUPPORTED,
        Err(_) => CUDNN_STATUS_BAD_PARAM,
    }
}

fn no_workspace() -> usize {
    probe::report_once(Fact::CudnnWorkspaces);
    0
}

static DESCRIPTORS: Global<Descriptors> = Global::new();

fn workspace(descriptor: Handle) -> Result<i64> {
    let bytes = match DESCRIPTORS.lock()?.workspace(descriptor).unwrap_or(Workspace::OfAttention(0)) {
        Workspace::OfConvolution(bytes) => {
            probe::convolution_workspace(Bytes(bytes));
            bytes
        }
        Workspace::OfAttention(bytes) => {
            probe::report_once(Fact::CudnnWorkspaces);
            bytes.saturating_add(ATTENTION_BYTES)
        }
    };
    Ok(bytes.try_into().unwrap_or(i64::MAX))
}

/// Makes engines of the caller's descriptors, and gives their number. If the first one's workspace does not
/// fit, PyTorch tries the next, and a real cuDNN has slower engines that need next to none.
fn offer_engines(all: &mut Descriptors, heuristics: Handle, engines: &[Handle]) -> usize {
    let workspaces = match all.workspace(heuristics) {
        first @ Some(Workspace::OfConvolution(1..)) => vec![first, Some(Workspace::OfConvolution(0))],
        other => vec![other],
    };
    engines.iter().zip(&workspaces).for_each(|(engine, workspace)| all.set_workspace(*engine, *workspace));
    if engines.is_empty() { workspaces.len() } else { workspaces.len().min(engines.len()) }
}

fn operand(attribute: c_int) -> Option<(Operation, Operand)> {
    use {Operand::*, Operation::*};
    Some(match attribute {
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X => (Convolution(Output), Input),
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W => (Convolution(Output), Weight),
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y => (Convolution(Output), Output),
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX => (Convolution(Input), Input),
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W => (Convolution(Input), Weight),
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY => (Convolution(Input), Output),
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X => (Convolution(Weight), Input),
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW => (Convolution(Weight), Weight),
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY => (Convolution(Weight), Output),
        CUDNN_ATTR_OPERATION_REDUCTION_XDESC => (Reduction, Input),
        CUDNN_ATTR_OPERATION_REDUCTION_YDESC => (Reduction, Output),
        _ => return None,
    })
}

exports! { status;
    fn cudnnGetStream(_handle: Handle, stream: Out<Handle>) {
        stream.set(0)
    }

    fn cudnnBackendCreateDescriptor(_kind: c_int, descriptor: Out<Handle>) {
        descriptor.set(new_handle())
    }

    fn cudnnBackendDestroyDescriptor(descriptor: Handle) {
        DESCRIPTORS.lock()?.destroy(descriptor);
        Ok(())
    }

    fn cudnnBackendSetAttribute(descriptor: Handle, attribute: c_int, _kind: c_int, count: i64, values: Out<i64>) {
        let mut all = DESCRIPTORS.lock()?;
        // SAFETY: this is called only for attributes that are arrays of `count` 64-bit sizes, or of descriptors.
        let words = || unsafe { values.read_all::<usize>(count) };
        match (attribute, operand(attribute)) {
            (_, Some(role)) => {
                let (major, _) = config::gpu()?.card.capability;
                words().into_iter().for_each(|tensor| all.set_operand(descriptor, role, tensor, major));
            }
            (CUDNN_ATTR_TENSOR_DATA_TYPE, _) => {
                // SAFETY: this attribute is an array of `count` C enums.
                all.tensor(descriptor).width = match unsafe { values.read_all::<c_int>(count) }[..] {
                    [CUDNN_DATA_HALF | CUDNN_DATA_BFLOAT16] => 2,
                    [CUDNN_DATA_FLOAT] => 4,
                    _ => 0,
                }
            }
            (CUDNN_ATTR_TENSOR_DIMENSIONS, _) => all.tensor(descriptor).set_shape(&words()),
            (CUDNN_ATTR_TENSOR_STRIDES, _) => all.tensor(descriptor).is_channels_last = words().get(1) == Some(&1),
            (
                CUDNN_ATTR_OPERATIONGRAPH_OPS | CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH
                | CUDNN_ATTR_ENGINE_OPERATION_GRAPH | CUDNN_ATTR_ENGINECFG_ENGINE
                | CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
                _,
            ) => all.derive(descriptor, &words()),
            _ => {}
        }
        Ok(())
    }

    /// Engines have no knobs and no notes. Where the attribute is an array of descriptors, the caller has
    /// already created them, so there is nothing to write.
    fn cudnnBackendGetAttribute(
        descriptor: Handle, attribute: c_int, _kind: c_int, capacity: i64, count: Out<i64>, values: Out<i64>
    ) {
        let value = match attribute {
            CUDNN_ATTR_ENGINECFG_KNOB_CHOICES | CUDNN_ATTR_ENGINE_KNOB_INFO
            | CUDNN_ATTR_ENGINE_NUMERICAL_NOTE | CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE => {
                count.set_optional(0);
                return Ok(());
            }
            CUDNN_ATTR_ENGINEHEUR_RESULTS => {
                // SAFETY: for this attribute the caller passes an array of `capacity` descriptors.
                let engines = unsafe { values.read_all(capacity) };
                count.set_optional(offer_engines(&mut *DESCRIPTORS.lock()?, descriptor, &engines) as i64);
                return Ok(());
            }
            CUDNN_ATTR_ENGINECFG_ENGINE => None,
            CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE | CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE => {
                Some(workspace(descriptor)?)
            }
            CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED | CUDNN_ATTR_ENGINE_GLOBAL_INDEX => Some(0),
            CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT => Some(ENGINE_COUNT),
            _ => {
                return probe::unsupported(&format!("cudnnBackendGetAttribute for the attribute {attribute}"));
            }
        };
        count.set_optional(1);
        match value.filter(|_| capacity > 0) {
            Some(value) if attribute == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED => {
                values.narrow().set(value as i32)
            }
            Some(value) => values.set(value),
            None => Ok(()),
        }
    }
}

constructors!(status, new_library_handle; "cudnn" [Create]);
constructors!(status, new_handle; "cudnnCreate" [Tensor Filter Convolution Activation] x [Descriptor]);

zeroing!(no_workspace(); [_ _ _ _ _ _ _ _] (size: usize) "cudnnGetBatchNormalization" [ForwardTrainingExWorkspaceSize]);
zeroing!(no_workspace(); [_ _ _ _ _ _ _ _ _ _] (size: usize) "cudnnGetBatchNormalization" [BackwardExWorkspaceSize]);
zeroing!(no_workspace(); [_ _ _ _ _] (size: usize) "cudnnGetBatchNormalization" [TrainingExReserveSpaceSize]);

kernels!("cudnn" [
    BackendExecute BatchNormalizationBackwardEx BatchNormalizationForwardInference
    BatchNormalizationForwardTrainingEx
]);

stream_setters!("cudnn"[SetStream]);
no_ops!("cudnn" [
    Destroy BackendFinalize
    SetActivationDescriptor SetConvolutionGroupCount SetConvolutionMathType SetConvolutionNdDescriptor
    SetFilterNdDescriptor SetTensorNdDescriptor
]);
no_ops!("cudnnDestroy" [Activation Convolution CTCLoss Dropout Filter SpatialTransformer] x [
    Descriptor
]);

// CTC loss, grid sampling, pooling, and the convolutions of cuDNN 7.
unsupported!(status; "cudnnCreate" [CTCLoss Pooling SpatialTransformer] x [Descriptor]);
unsupported!(status; "cudnn" [
    GetFilterNdDescriptor
    CTCLoss CTCLoss_v8 GetCTCLossWorkspaceSize GetCTCLossWorkspaceSize_v8 SetCTCLossDescriptorEx
    SetCTCLossDescriptor_v9 SetSpatialTransformerNdDescriptor PoolingForward SetPooling2dDescriptor
]);
unsupported!(status; "cudnnSpatialTf" [GridGenerator Sampler] x [Forward Backward]);
unsupported!(status; "cudnnConvolution" [Forward BackwardData BackwardFilter BiasActivationForward]);
unsupported!(status; "cudnnFindConvolution" [Forward BackwardData BackwardFilter] x [AlgorithmEx]);
unsupported!(status; "cudnnGetConvolution" [Forward BackwardData BackwardFilter] x [
    Algorithm_v7 WorkspaceSize
]);
