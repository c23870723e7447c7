//! NCCL. [`collectives`](crate::collectives) moves the values of small messages between local ranks.

use std::{
    cell::RefCell,
    ffi::{c_char, c_int},
    process,
};

use crate::{
    abi::{Handle, Out, new_handle},
    collectives::{self, Call, Kind},
    error::{Error, Result},
    probe,
};

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u64; 16]);

impl UniqueId {
    fn name(&self) -> String {
        format!("{:x}-{:x}", self.0[0], self.0[1])
    }
}

thread_local! {
    /// How many groups are open, and the calls that wait for the last to end.
    static GROUP: RefCell<(usize, Vec<Call>)> = const { RefCell::new((0, Vec::new())) };
}

fn status(result: Result) -> c_int {
    const INVALID_USAGE: c_int = 5;
    const REMOTE_ERROR: c_int = 6;
    match result {
        Ok(()) => 0,
        Err(Error::PeerGone) => REMOTE_ERROR,
        Err(_) => INVALID_USAGE,
    }
}

fn join(communicator: Out<Handle>, name: String, size: c_int, rank: c_int) -> Result {
    probe::estimated(
        "NCCL's own buffers are left out. They are outside PyTorch's allocator, on top of the peaks.",
    );
    communicator.set(collectives::join_others(name, size as usize, rank as usize)?)
}

fn submit(
    kind: Kind,
    [from, to]: [usize; 2],
    count: usize,
    data_type: c_int,
    communicator: Handle,
) -> Result {
    let call = Call { kind, from, to, count, data_type, communicator };
    GROUP.with_borrow_mut(|(depth, waiting)| match depth {
        0 => collectives::run(&[call]),
        _ => {
            waiting.push(call);
            Ok(())
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const c_char {
    c"".as_ptr()
}

exports! { status;
    fn ncclGetUniqueId(id: Out<UniqueId>) {
        let mut words = [0; 16];
        words[..2].copy_from_slice(&[process::id().into(), new_handle() as u64]);
        id.set(UniqueId(words))
    }

    fn ncclCommInitRank | ncclCommInitRankConfig(new: Out<Handle>, size: c_int, id: UniqueId, rank: c_int) {
        join(new, id.name(), size, rank)
    }

    fn ncclCommInitRankScalable(new: Out<Handle>, size: c_int, rank: c_int, _count: c_int, ids: Option<&UniqueId>) {
        join(new, ids.ok_or(Error::InvalidValue)?.name(), size, rank)
    }

    fn ncclCommInitAll(all: Out<Handle>, size: u32) {
        let (name, size) = (format!("{:x}-{:x}", process::id(), new_handle()), size as usize);
        // SAFETY: the caller's array has room for `size` communicators.
        unsafe { all.set_all((0..size).map(|rank| collectives::join(name.clone(), size, rank))) }
    }

    fn ncclCommSplit(parent: Handle, colour: c_int, key: c_int, new: Out<Handle>) {
        new.set(collectives::split(parent, colour, key)?)
    }

    fn ncclCommCount(communicator: Handle, size: Out<c_int>) {
        size.set(collectives::place(communicator)?.0 as c_int)
    }

    fn ncclCommUserRank(communicator: Handle, rank: Out<c_int>) {
        rank.set(collectives::place(communicator)?.1 as c_int)
    }

    fn ncclCommGetAsyncError(_communicator: Handle, error: Out<c_int>) {
        error.set(0)
    }

    fn ncclCommRegister(_communicator: Handle, _buffer: usize, _size: usize, registration: Out<Handle>) {
        registration.set(new_handle())
    }

    /// Whatever it reduces is unknown.
    fn ncclRedOpCreatePreMulSum(operation: Out<c_int>) {
        operation.set(c_int::MAX)
    }

    fn ncclGroupStart() {
        GROUP.with_borrow_mut(|(depth, _)| *depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() {
        GROUP.with_borrow_mut(|(depth, waiting)| {
            *depth = depth.saturating_sub(1);
            if *depth == 0 { collectives::run(&std::mem::take(waiting)) } else { Ok(()) }
        })
    }

    fn ncclAllReduce | ncclAllReduceConfig(from: usize, to: usize, count: usize, of: c_int, how: c_int, group: Handle) {
        submit(Kind::Reduce { how, root: None }, [from, to], count, of, group)
    }

    fn ncclReduce | ncclReduceConfig(
        from: usize, to: usize, count: usize, of: c_int, how: c_int, root: u32, group: Handle
    ) {
        submit(Kind::Reduce { how, root: Some(root as usize) }, [from, to], count, of, group)
    }

    fn ncclReduceScatter | ncclReduceScatterConfig(
        from: usize, to: usize, count: usize, of: c_int, how: c_int, group: Handle
    ) {
        submit(Kind::ReduceScatter { how }, [from, to], count, of, group)
    }

    fn ncclBroadcast | ncclBroadcastConfig(from: usize, to: usize, count: usize, of: c_int, root: u32, group: Handle) {
        submit(Kind::Broadcast { root: root as usize }, [from, to], count, of, group)
    }

    fn ncclBcast(buffer: usize, count: usize, of: c_int, root: u32, group: Handle) {
        submit(Kind::Broadcast { root: root as usize }, [buffer, buffer], count, of, group)
    }

    fn ncclAllGather | ncclAllGatherConfig(from: usize, to: usize, count: usize, of: c_int, group: Handle) {
        submit(Kind::Gather { root: None }, [from, to], count, of, group)
    }

    fn ncclGather | ncclGatherConfig(from: usize, to: usize, count: usize, of: c_int, root: u32, group: Handle) {
        submit(Kind::Gather { root: Some(root as usize) }, [from, to], count, of, group)
    }

    fn ncclAlltoAll | ncclAlltoAllConfig(from: usize, to: usize, count: usize, of: c_int, group: Handle) {
        submit(Kind::AllToAll, [from, to], count, of, group)
    }

    fn ncclSend(from: usize, count: usize, of: c_int, peer: u32, group: Handle) {
        submit(Kind::Send { peer: peer as usize }, [from, 0], count, of, group)
    }

    fn ncclRecv(to: usize, count: usize, of: c_int, peer: u32, group: Handle) {
        submit(Kind::Receive { peer: peer as usize }, [0, to], count, of, group)
    }
}

nothing_to_do!("nccl" [CommAbort CommDeregister CommDestroy CommFinalize RedOpDestroy]);

// Elastic jobs, symmetric memory, and one-sided communication.
uncovered!(status; "nccl" [
    CommGetUniqueId CommGrow CommMemStats CommResume CommRevoke CommShrink CommSuspend CommWindowDeregister
    CommWindowRegister DevCommCreate DevCommDestroy GroupSimulateEnd MemAlloc MemFree PutSignal Signal WaitSignal
]);
