//! The workspace of a cuDNN plan, estimated from the descriptors that lead up to it. docs/accuracy.md compares
//! it with readings from an H100.

use std::collections::BTreeMap;

use crate::abi::Handle;

/// The partial sums of a weight's gradient. Most readings are between 1 and 8 MiB.
const PARTIAL_SUMS: u64 = 4 << 20;

#[derive(Clone, Copy, Default)]
pub struct Tensor {
    elements: u64,
    channels: u64,
    /// Of one image, or of one filter.
    positions: u64,
    /// The bytes of one element.
    pub width: u64,
    pub is_channels_last: bool,
}

impl Tensor {
    pub fn set_shape(&mut self, shape: &[usize]) {
        let product =
            |skipped| shape.iter().skip(skipped).fold(1, |all, size| size.saturating_mul(all)) as u64;
        (self.elements, self.positions) = (product(0), product(2));
        self.channels = shape.get(1).map_or(1, |size| *size as u64);
    }

    fn bytes(self) -> u64 {
        self.elements.saturating_mul(self.width)
    }
}

/// The tensors of an operation, as its forward pass names them.
#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Input,
    Weight,
    Output,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    /// It writes that operand, or its gradient, and reads the other two.
    Convolution(Operand),
    Reduction,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workspace {
    OfConvolution(u64),
    OfAttention(u64),
}

#[derive(Clone, Copy, Default)]
struct Descriptor {
    tensor: Tensor,
    operands: [Tensor; 3],
    /// For an operation that has one, and whatever is made from it.
    workspace: Option<Workspace>,
}

/// The descriptors that exist, and have anything to remember.
#[derive(Default)]
pub struct Descriptors(BTreeMap<Handle, Descriptor>);

impl Descriptors {
    pub fn tensor(&mut self, handle: Handle) -> &mut Tensor {
        &mut self.0.entry(handle).or_default().tensor
    }

    /// `major` is that of the card's compute capability.
    pub fn set_operand(
        &mut self,
        handle: Handle,
        (operation, role): (Operation, Operand),
        tensor: Handle,
        major: u8,
    ) {
        let tensor = *self.tensor(tensor);
        let descriptor = self.0.entry(handle).or_default();
        descriptor.operands[role as usize] = tensor;
        let [input, _, output] = descriptor.operands;
        descriptor.workspace = match operation {
            Operation::Convolution(written) => {
                Some(Workspace::OfConvolution(convolution(descriptor.operands, written, major)))
            }
            // Heads that share a key write a gradient each, and those are summed. The softmax sums in float32.
            Operation::Reduction if output.width == 2 => {
                Some(Workspace::OfAttention(input.elements.saturating_mul(2)))
            }
            Operation::Reduction => None,
        };
    }

    /// Says that `whole` is made from `parts`, as a graph is from operations, or a plan from an engine.
    pub fn derive(&mut self, whole: Handle, parts: &[Handle]) {
        let all = parts.iter().filter_map(|part| self.workspace(*part)).reduce(|first, second| {
            match (first, second) {
                (Workspace::OfAttention(first), Workspace::OfAttention(second)) => {
                    Workspace::OfAttention(first.saturating_add(second))
                }
                _ => first,
            }
        });
        self.set_workspace(whole, all);
    }

    pub fn workspace(&self, handle: Handle) -> Option<Workspace> {
        self.0.get(&handle)?.workspace
    }

    pub fn set_workspace(&mut self, handle: Handle, workspace: Option<Workspace>) {
        self.0.entry(handle).or_default().workspace = workspace;
    }

    pub fn destroy(&mut self, handle: Handle) {
        self.0.remove(&handle);
    }
}

/// Tensor cores read channels last. So for tensors in PyTorch's usual order, cuDNN copies the two that it reads into
/// its workspace, and mostly it also writes the result there.
fn convolution(operands: [Tensor; 3], written: Operand, major: u8) -> u64 {
    let [input, weight, output] = operands;
    let is_product =
        weight.positions == 1 && weight.channels == input.channels && input.positions == output.positions;
    // These have kernels for the CUDA cores that are faster than a copy.
    let is_direct = match written {
        Operand::Output => weight.channels == 1 || (input.channels <= 4 && weight.positions <= 27),
        Operand::Input => weight.channels == 1,
        Operand::Weight => false,
    };
    let is_copied = |(index, tensor): &(usize, Tensor)| {
        let has_tensor_cores =
            tensor.width == 2 || (tensor.width == 4 && (*index != written as usize || major >= 9));
        has_tensor_cores && !(tensor.is_channels_last || is_product || is_direct)
    };
    let sums = if written == Operand::Weight { PARTIAL_SUMS } else { 0 };
    operands
        .into_iter()
        .enumerate()
        .filter(is_copied)
        .fold(sums, |all, (_, it)| all.saturating_add(it.bytes()))
}

#[cfg(test)]
mod tests {
    use super::{Operand::*, *};

    /// For 100 elements in 10 channels, which become 200 in 20.
    fn copied(like: Tensor, taps: usize, written: Operand, major: u8) -> u64 {
        let operands = [[1, 10, 10], [20, 10, taps], [1, 20, 10]].map(|shape| {
            let mut tensor = like;
            tensor.set_shape(&shape);
            tensor
        });
        convolution(operands, written, major)
    }

    fn of_width(width: u64) -> Tensor {
        Tensor { width, ..Tensor::default() }
    }

    #[test]
    fn it_follows_the_width_the_filter_the_pass_and_the_card() {
        let (half, single) = (of_width(2), of_width(4));
        assert_eq!(copied(half, 3, Output, 8), 2 * 900);
        assert_eq!([8, 9].map(|major| copied(single, 3, Output, major)), [4 * 700, 4 * 900]);
        assert_eq!([Output, Input, Weight].map(|written| copied(half, 1, written, 9)), [0, 0, PARTIAL_SUMS]);
    }

    #[test]
    fn float64_and_channels_last_are_not_copied() {
        assert_eq!(copied(of_width(8), 3, Output, 9), 0);
        assert_eq!(copied(Tensor { is_channels_last: true, ..of_width(2) }, 3, Output, 9), 0);
    }

    #[test]
    fn a_whole_has_the_sum_of_its_attentions_or_its_first_convolution() {
        let derived = |kind: fn(u64) -> Workspace| {
            let mut descriptors = Descriptors::default();
            descriptors.set_workspace(2, Some(kind(10)));
            descriptors.set_workspace(3, Some(kind(5)));
            descriptors.derive(4, &[1, 2, 3]);
            descriptors.destroy(2);
            [2, 4].map(|handle| descriptors.workspace(handle))
        };
        assert_eq!(derived(Workspace::OfAttention), [None, Some(Workspace::OfAttention(15))]);
        assert_eq!(derived(Workspace::OfConvolution), [None, Some(Workspace::OfConvolution(10))]);
    }
}
