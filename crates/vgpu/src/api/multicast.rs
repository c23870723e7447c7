//! Symmetric memory: allocations that ranks map from each other, and the multicast objects that join them.
//!
//! Each stays booked to the rank that made it. What one rank writes there, the others do not see.

use std::{ffi::c_int, fs::File, os::fd::IntoRawFd};

use vramscope_gpus::overheads::MULTICAST_GRANULARITY;

use super::driver::status;
use crate::{
    abi::{Handle, Out, new_handle},
    constants::*,
    error::Error,
    ledger::GRANULARITY,
    machine, probe,
};

exports! { status;
    /// The descriptor is a real one, since it is sent to the peers over a socket.
    fn cuMemExportToShareableHandle(descriptor: Out<c_int>, memory: Handle, kind: c_int) {
        if kind != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR {
            return probe::unsupported("cuMemExportToShareableHandle for a fabric handle");
        }
        if machine::lock()?.memory.is_allocators(memory) {
            return probe::unsupported("the sharing of expandable segments between processes");
        }
        descriptor.set(File::open("/dev/null").map_err(|_| Error::InvalidValue)?.into_raw_fd())
    }

    /// These handles take nothing from the card, and `cuMemRelease` accepts them.
    fn cuMemImportFromShareableHandle | cuMulticastCreate(handle: Out<Handle>) {
        let new = new_handle();
        machine::lock()?.create(new, None, machine::current_card()?, 0)?;
        handle.set(new)
    }

    fn cuMulticastGetGranularity(granularity: Out<usize>, _properties: usize, option: c_int) {
        let is_recommended = option == CU_MULTICAST_GRANULARITY_RECOMMENDED;
        granularity.set(if is_recommended { MULTICAST_GRANULARITY.0 as usize } else { GRANULARITY })
    }
}

no_ops!("cuMulticast" [AddDevice BindMem Unbind]);
