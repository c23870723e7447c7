//! The workspace of a cuDNN convolution, estimated from the descriptors that lead up to its plan.
//!
//! Tensor cores read channels last. So for tensors in PyTorch's usual order, cuDNN copies the two that it
//! reads into its workspace, and mostly it also writes the result there. docs/accuracy.md has the evidence,
//! which is of forward passes alone.

use std::collections::BTreeMap;

use crate::abi::Handle;

#[derive(Clone, Copy, Default)]
pub struct Tensor {
    pub elements: u64,
    /// The bytes of one element.
    pub width: u64,
    pub is_channels_last: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Read,
    Written,
}

#[derive(Clone, Copy, Default)]
struct Descriptor {
    tensor: Tensor,
    /// For a convolution, and whatever is made from it. Other operations have none.
    workspace: Option<u64>,
}

/// The descriptors that exist, and have anything to remember.
#[derive(Default)]
pub struct Descriptors(BTreeMap<Handle, Descriptor>);

impl Descriptors {
    pub fn tensor(&mut self, handle: Handle) -> &mut Tensor {
        &mut self.0.entry(handle).or_default().tensor
    }

    /// `major` is that of the card's compute capability.
    pub fn add_operand(&mut self, convolution: Handle, tensor: Handle, role: Operand, major: u8) {
        let Tensor { elements, width, is_channels_last } = *self.tensor(tensor);
        let is_copied =
            !is_channels_last && (width == 2 || (width == 4 && (role == Operand::Read || major >= 9)));
        let before = self.workspace(convolution).unwrap_or(0);
        let added = if is_copied { elements.saturating_mul(width) } else { 0 };
        self.set_workspace(convolution, Some(before.saturating_add(added)));
    }

    /// Says that `whole` is made from `parts`, as a graph is from operations, or a plan from an engine.
    pub fn derive(&mut self, whole: Handle, parts: &[Handle]) {
        self.set_workspace(whole, parts.iter().filter_map(|part| self.workspace(*part)).max());
    }

    pub fn workspace(&self, handle: Handle) -> Option<u64> {
        self.0.get(&handle)?.workspace
    }

    pub fn set_workspace(&mut self, handle: Handle, bytes: Option<u64>) {
        self.0.entry(handle).or_default().workspace = bytes;
    }

    pub fn destroy(&mut self, handle: Handle) {
        self.0.remove(&handle);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The workspace of a plan for a convolution that reads 100 and 10 elements, and writes 1,000.
    fn workspace(width: u64, is_channels_last: bool, major: u8) -> Option<u64> {
        let (mut all, [convolution, graph, plan]) = (Descriptors::default(), [1, 2, 3]);
        for (elements, role) in [(100, Operand::Read), (10, Operand::Read), (1000, Operand::Written)] {
            *all.tensor(4) = Tensor { elements, width, is_channels_last };
            all.add_operand(convolution, 4, role, major);
        }
        all.derive(graph, &[99, convolution]);
        all.destroy(convolution);
        all.derive(plan, &[graph]);
        all.workspace(plan)
    }

    #[test]
    fn it_follows_the_width_the_layout_and_the_card() {
        let cases = [(2, false, 8), (4, false, 8), (4, false, 9), (8, false, 9), (2, true, 9)];
        let found = cases.map(|(width, last, major)| workspace(width, last, major));
        assert_eq!(found, [2 * 1110, 4 * 110, 4 * 1110, 0, 0].map(Some));
    }
}
