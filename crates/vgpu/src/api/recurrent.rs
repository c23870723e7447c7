//! cuDNN's recurrent networks. PyTorch asks where each weight lies, so these descriptors have content.

use std::{collections::BTreeMap, ffi::c_int};

use vramscope_protocol::fact::Fact;

use super::cudnn::status;
use crate::{
    abi::{Handle, Out},
    constants::*,
    error::{Error, Result},
    global::Global,
    probe,
};

/// The approximate size of dropout's random number generator states.
const DROPOUT_STATES: usize = 1 << 20;
/// The part of the workspace that does not depend on the sizes.
const LEAST_WORK: usize = 16 << 20;

#[derive(Clone, Copy)]
struct Network {
    gates: usize,
    directions: usize,
    layers: usize,
    input: usize,
    hidden: usize,
    /// The width of a layer's output, which a projection makes less than `hidden`.
    output: usize,
    data_type: c_int,
}

#[derive(Clone, Copy)]
enum Descriptor {
    Network(Network),
    /// The number of time steps in a batch: the longest sequence times the batch size.
    Sequences(usize),
    Matrix {
        data_type: c_int,
        rows: usize,
        columns: usize,
    },
}

static DESCRIPTORS: Global<BTreeMap<Handle, Descriptor>> = Global::new();

fn network(handle: Handle) -> Result<Network> {
    match DESCRIPTORS.lock()?.get(&handle) {
        Some(Descriptor::Network(network)) => Ok(*network),
        _ => Err(Error::InvalidValue),
    }
}

impl Network {
    fn element_size(self) -> usize {
        match self.data_type {
            CUDNN_DATA_FLOAT => 4,
            CUDNN_DATA_DOUBLE => 8,
            // The only other types of a recurrent network are half and bfloat16.
            _ => 2,
        }
    }

    /// The rows and columns of each matrix of a pseudo-layer, which is cuDNN's word for one direction of one
    /// layer. The matrices for the input come first, then those for the state, and then the projection.
    fn matrices(self, pseudo_layer: usize) -> impl Iterator<Item = [usize; 2]> {
        let input = if pseudo_layer < self.directions { self.input } else { self.output * self.directions };
        let gates =
            [input, self.output].into_iter().flat_map(move |width| vec![[self.hidden, width]; self.gates]);
        gates.chain((self.output < self.hidden).then_some([self.output, self.hidden]))
    }

    /// The bytes before a matrix. All the matrices come first, and then all the biases.
    fn matrix_offset(self, pseudo_layer: usize, matrix: usize) -> usize {
        let before = (0..pseudo_layer)
            .flat_map(|pseudo_layer| self.matrices(pseudo_layer))
            .chain(self.matrices(pseudo_layer).take(matrix));
        before.map(|[rows, columns]| rows * columns).sum::<usize>() * self.element_size()
    }

    fn bias_offset(self, pseudo_layer: usize, matrix: usize) -> usize {
        let biases = (pseudo_layer * 2 * self.gates + matrix) * self.hidden * self.element_size();
        self.matrix_offset(self.pseudo_layers(), 0) + biases
    }

    fn pseudo_layers(self) -> usize {
        self.layers * self.directions
    }
}

exports! { status;
    fn cudnnDestroyRNNDescriptor | cudnnDestroyRNNDataDescriptor | cudnnDestroyTensorDescriptor(
        handle: Handle
    ) {
        DESCRIPTORS.lock()?.remove(&handle);
        Ok(())
    }

    fn cudnnDropoutGetStatesSize(_handle: Handle, size: Out<usize>) {
        size.set(DROPOUT_STATES)
    }

    fn cudnnSetRNNDescriptor_v8(
        handle: Handle, _algorithm: c_int, cell: c_int, _bias: c_int, direction_mode: c_int,
        _input_mode: c_int, data_type: c_int, _precision: c_int, _math: c_int,
        input: u32, hidden: u32, output: u32, layers: u32
    ) {
        let gates = match cell {
            CUDNN_RNN_RELU | CUDNN_RNN_TANH => 1,
            CUDNN_GRU => 3,
            CUDNN_LSTM => 4,
            _ => return Err(Error::InvalidValue),
        };
        let [input, hidden, output, layers] = [input, hidden, output, layers].map(|size| size as usize);
        let directions = if direction_mode == CUDNN_UNIDIRECTIONAL { 1 } else { 2 };
        let output = if output == 0 { hidden } else { output };
        let network = Network { gates, directions, layers, input, hidden, output, data_type };
        DESCRIPTORS.lock()?.insert(handle, Descriptor::Network(network));
        Ok(())
    }

    fn cudnnSetRNNDataDescriptor(
        handle: Handle, _data_type: c_int, _layout: c_int, longest: u32, batch: u32
    ) {
        DESCRIPTORS.lock()?.insert(handle, Descriptor::Sequences(longest as usize * batch as usize));
        Ok(())
    }

    fn cudnnGetRNNWeightSpaceSize(_handle: Handle, descriptor: Handle, size: Out<usize>) {
        let network = network(descriptor)?;
        size.set(network.bias_offset(network.pseudo_layers(), 0))
    }

    fn cudnnGetRNNWeightParams(
        _handle: Handle, descriptor: Handle, pseudo_layer: u32, _size: usize, weights: usize, index: u32,
        matrix: Handle, matrix_address: Out<usize>, bias: Handle, bias_address: Out<usize>
    ) {
        let (network, pseudo_layer, index) = (network(descriptor)?, pseudo_layer as usize, index as usize);
        let [rows, columns] = network.matrices(pseudo_layer).nth(index).ok_or(Error::InvalidValue)?;
        let data_type = network.data_type;
        DESCRIPTORS.lock()?.extend([
            (matrix, Descriptor::Matrix { data_type, rows, columns }),
            (bias, Descriptor::Matrix { data_type, rows, columns: 1 }),
        ]);
        matrix_address.set_optional(weights + network.matrix_offset(pseudo_layer, index));
        // A projection has no bias.
        let has_bias = index < 2 * network.gates;
        let address = if has_bias { weights + network.bias_offset(pseudo_layer, index) } else { 0 };
        bias_address.set_optional(address);
        Ok(())
    }

    fn cudnnGetTensorNdDescriptor(
        handle: Handle, capacity: c_int, kind: Out<c_int>, rank: Out<c_int>,
        sizes: Out<[c_int; 3]>, strides: Out<[c_int; 3]>
    ) {
        let found = DESCRIPTORS.lock()?.get(&handle).copied().filter(|_| capacity >= 3);
        let Some(Descriptor::Matrix { data_type, rows, columns }) = found else {
            return probe::unsupported("cudnnGetTensorNdDescriptor for anything but a recurrent weight");
        };
        let (rows, columns) = (rows as c_int, columns as c_int);
        strides.set_optional([rows * columns, columns, 1]);
        kind.set(data_type).and(rank.set(3)).and(sizes.set([1, rows, columns]))
    }

    /// Both grow with a layer's states for all the steps. The rule is from readings on an H100.
    fn cudnnGetRNNTempSpaceSizes(
        _handle: Handle, descriptor: Handle, mode: c_int, data: Handle, work: Out<usize>, reserve: Out<usize>
    ) {
        let network = network(descriptor)?;
        let Some(Descriptor::Sequences(steps)) = DESCRIPTORS.lock()?.get(&data).copied() else {
            return Err(Error::InvalidValue);
        };
        probe::report_once(Fact::RecurrentScratch);
        let Network { gates, directions, layers, hidden, .. } = network;
        let states = steps * directions * hidden * network.element_size();
        // For a plain network, a GRU and an LSTM.
        let kept = match gates {
            _ if mode == CUDNN_FWD_MODE_INFERENCE => 0,
            1 => 2,
            3 => 7,
            _ => 6,
        };
        reserve.set_optional(kept * layers * states);
        work.set((gates + layers - 1) * states + network.bias_offset(network.pseudo_layers(), 0) + LEAST_WORK)
    }
}

constructors!(status, new_handle; "cudnnCreate" [RNN RNNData Dropout] x [Descriptor]);
kernels!("cudnnRNN" [Forward BackwardData_v8 BackwardWeights_v8]);
no_ops!("cudnn" [Set Restore] x [DropoutDescriptor]);
