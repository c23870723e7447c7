//! Memory and events that one process lends to another. The memory stays booked to its owner.

use vramscope_protocol::fact::Fact;

use super::status;
use crate::{abi::Out, constants::CUDA_IPC_HANDLE_SIZE, error::Error, machine, probe};

/// Opaque to the program. For memory, the first word is the size of the allocation.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct IpcHandle([usize; CUDA_IPC_HANDLE_SIZE / size_of::<usize>()]);

exports! { status;
    fn cudaIpcGetMemHandle(handle: Out<IpcHandle>, address: usize) {
        let (_, range) = machine::lock()?.memory.find(address).ok_or(Error::InvalidValue)?;
        probe::report(Fact::SharedTensor);
        let mut new = IpcHandle::default();
        // PyTorch opens each handle once, so they have to differ.
        new.0[..3].copy_from_slice(&[range.len(), range.start, std::process::id() as usize]);
        handle.set(new)
    }

    fn cudaIpcOpenMemHandle(address: Out<usize>, handle: IpcHandle) {
        let (card, mut machine) = (machine::current_card()?, machine::lock()?);
        machine.memory.ensure_context(card)?;
        address.set(machine.memory.reserve(card, handle.0[0])?)
    }

    fn cudaIpcCloseMemHandle(address: usize) {
        machine::lock()?.free(address)
    }

    fn cudaIpcGetEventHandle(handle: Out<IpcHandle>) {
        handle.set(IpcHandle::default())
    }
}

constructors!(status, new_handle; "cudaIpc" [OpenEventHandle]);
