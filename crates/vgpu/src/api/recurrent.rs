//! cuDNN's recurrent networks. PyTorch asks where each weight lies, so these descriptors have content.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::cudnn::status;
use crate::{
    abi::{Handle, Out, new_handle},
    error::{Error, Result},
    probe,
};

/// The generator states that dropout keeps, roughly.
const DROPOUT_STATES: usize = 1 << 20;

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
    /// The steps of all the sequences of a batch.
    Sequences(usize),
    Matrix {
        data_type: c_int,
        rows: usize,
        columns: usize,
    },
}

fn descriptors() -> MutexGuard<'static, BTreeMap<Handle, Descriptor>> {
    static DESCRIPTORS: Mutex<BTreeMap<Handle, Descriptor>> = Mutex::new(BTreeMap::new());
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn network(handle: Handle) -> Result<Network> {
    match descriptors().get(&handle) {
        Some(Descriptor::Network(network)) => Ok(*network),
        _ => Err(Error::InvalidValue),
    }
}

impl Network {
    fn element_size(self) -> usize {
        match self.data_type {
            0 => 4,
            1 => 8,
            _ => 2,
        }
    }

    /// The rows and columns of each matrix of one direction of one layer: for the input, for the state, and
    /// for the projection.
    fn matrices(self, pass: usize) -> impl Iterator<Item = [usize; 2]> {
        let input = if pass < self.directions { self.input } else { self.output * self.directions };
        let gates =
            [input, self.output].into_iter().flat_map(move |width| vec![[self.hidden, width]; self.gates]);
        gates.chain((self.output < self.hidden).then_some([self.output, self.hidden]))
    }

    /// The bytes before a matrix. All the matrices come first, and then all the biases.
    fn matrix_offset(self, pass: usize, matrix: usize) -> usize {
        let before = (0..pass).flat_map(|pass| self.matrices(pass)).chain(self.matrices(pass).take(matrix));
        before.map(|[rows, columns]| rows * columns).sum::<usize>() * self.element_size()
    }

    fn bias_offset(self, pass: usize, matrix: usize) -> usize {
        let biases = (pass * 2 * self.gates + matrix) * self.hidden * self.element_size();
        self.matrix_offset(self.passes(), 0) + biases
    }

    fn passes(self) -> usize {
        self.layers * self.directions
    }
}

exports! { status;
    fn cudnnCreateRNNDescriptor | cudnnCreateRNNDataDescriptor | cudnnCreateDropoutDescriptor(new: Out<Handle>) {
        new.set(new_handle())
    }

    fn cudnnDestroyRNNDescriptor | cudnnDestroyRNNDataDescriptor | cudnnDestroyTensorDescriptor(handle: Handle) {
        descriptors().remove(&handle);
        Ok(())
    }

    fn cudnnDropoutGetStatesSize(_handle: Handle, size: Out<usize>) {
        size.set(DROPOUT_STATES)
    }

    fn cudnnSetRNNDescriptor_v8(
        handle: Handle, _algorithm: c_int, cell: u32, _bias: c_int, both_ways: c_int, _input_mode: c_int,
        data_type: c_int, _precision: c_int, _math: c_int, input: u32, hidden: u32, output: u32, layers: u32
    ) {
        let gates = *[1, 1, 4, 3].get(cell as usize).ok_or(Error::InvalidValue)?;
        let [input, hidden, output, layers] = [input, hidden, output, layers].map(|size| size as usize);
        let (directions, output) = (1 + usize::from(both_ways != 0), if output == 0 { hidden } else { output });
        let network = Network { gates, directions, layers, input, hidden, output, data_type };
        descriptors().insert(handle, Descriptor::Network(network));
        Ok(())
    }

    fn cudnnSetRNNDataDescriptor(handle: Handle, _data_type: c_int, _layout: c_int, longest: u32, batch: u32) {
        descriptors().insert(handle, Descriptor::Sequences(longest as usize * batch as usize));
        Ok(())
    }

    fn cudnnGetRNNWeightSpaceSize(_handle: Handle, descriptor: Handle, size: Out<usize>) {
        let network = network(descriptor)?;
        size.set(network.bias_offset(network.passes(), 0))
    }

    fn cudnnGetRNNWeightParams(
        _handle: Handle, descriptor: Handle, pass: u32, _size: usize, weights: usize, index: u32,
        matrix: Handle, matrix_address: Out<usize>, bias: Handle, bias_address: Out<usize>
    ) {
        let (network, pass, index) = (network(descriptor)?, pass as usize, index as usize);
        let [rows, columns] = network.matrices(pass).nth(index).ok_or(Error::InvalidValue)?;
        let data_type = network.data_type;
        descriptors().extend([
            (matrix, Descriptor::Matrix { data_type, rows, columns }),
            (bias, Descriptor::Matrix { data_type, rows, columns: 1 }),
        ]);
        matrix_address.offer(weights + network.matrix_offset(pass, index));
        // A projection has no bias.
        bias_address.offer(if index < 2 * network.gates { weights + network.bias_offset(pass, index) } else { 0 });
        Ok(())
    }

    fn cudnnGetTensorNdDescriptor(
        handle: Handle, room: c_int, kind: Out<c_int>, rank: Out<c_int>, sizes: Out<[c_int; 3]>, strides: Out<[c_int; 3]>
    ) {
        let found = descriptors().get(&handle).copied().filter(|_| room >= 3);
        let Some(Descriptor::Matrix { data_type, rows, columns }) = found else {
            return probe::uncovered("cudnnGetTensorNdDescriptor for a tensor that is no recurrent weight");
        };
        let (rows, columns) = (rows as c_int, columns as c_int);
        strides.offer([rows * columns, columns, 1]);
        kind.set(data_type).and(rank.set(3)).and(sizes.set([1, rows, columns]))
    }

    /// Training has to keep every gate and the state, for each step of each layer.
    fn cudnnGetRNNTempSpaceSizes(
        _handle: Handle, descriptor: Handle, training: c_int, data: Handle, work: Out<usize>, reserve: Out<usize>
    ) {
        let network = network(descriptor)?;
        let Some(Descriptor::Sequences(steps)) = descriptors().get(&data).copied() else {
            return Err(Error::InvalidValue);
        };
        probe::estimated(
            "The scratch space of cuDNN's recurrent networks is an estimate, from their gates and states, and is \
             counted in the peaks.",
        );
        let one_layer = steps * network.directions * network.hidden * (network.gates + 1) * network.element_size();
        reserve.offer(if training == 0 { 0 } else { one_layer * network.layers });
        work.set(one_layer)
    }
}

kernels!("cudnnRNN" [Forward BackwardData_v8 BackwardWeights_v8]);
nothing_to_do!("cudnn" [Set Restore] x [DropoutDescriptor]);
