//! NCCL. [`collectives`](crate::collectives) moves the values of small messages between local ranks.

use std::{
    cell::RefCell,
    ffi::{c_char, c_int},
    process,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    abi::{Handle, Out, Text, new_handle},
    collectives::{self, Call, Kind},
    config,
    constants::*,
    error::{Error, Result},
    members, nccl_times,
};

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u64; NCCL_UNIQUE_ID_BYTES / size_of::<u64>()]);

impl UniqueId {
    fn name(&self) -> String {
        format!("{:x}-{:x}", self.0[0], self.0[1])
    }
}

/// The start of `ncclConfig_t`.
#[repr(C)]
struct Config {
    size: usize,
    /// From `magic` to `maxCTAs`.
    settings: [c_int; 6],
    network: Text,
}

fn join(id: &UniqueId, size: u32, rank: u32, config: Option<&Config>) -> Result<Handle> {
    let handle = collectives::join_others(id.name(), size as usize, rank as usize)?;
    collectives::set_members(handle, members::find(config.and_then(|config| config.network.get().ok())))
}

thread_local! {
    /// The depth of nested groups, and the calls that will run when the outermost one ends.
    static GROUP: RefCell<(usize, Vec<Call>)> = const { RefCell::new((0, Vec::new())) };
}

/// Whether a card has had no room for NCCL's buffers.
static RAN_OUT: AtomicBool = AtomicBool::new(false);

fn status(result: Result) -> c_int {
    match result {
        Ok(()) => ncclSuccess,
        Err(Error::PeerGone) => ncclRemoteError,
        Err(Error::OutOfMemory) => {
            RAN_OUT.store(true, Relaxed);
            ncclUnhandledCudaError
        }
        Err(_) => ncclInvalidUsage,
    }
}

fn run(calls: &[Call]) -> Result {
    members::NEXT_PEER.set(None);
    nccl_times::launch(calls)?;
    collectives::run(calls)
}

fn submit(
    kind: Kind,
    from: usize,
    to: usize,
    count: usize,
    data_type: c_int,
    communicator: Handle,
    stream: Handle,
) -> Result {
    let call = Call {
        kind,
        from,
        to,
        count,
        data_type,
        communicator,
        stream,
        peer_in_job: members::NEXT_PEER.get(),
    };
    call.connect()?;
    GROUP.with_borrow_mut(|(depth, waiting)| match depth {
        0 => run(&[call]),
        _ => {
            waiting.push(call);
            Ok(())
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const c_char {
    if RAN_OUT.load(Relaxed) { c"Cuda failure 2 'out of memory'" } else { c"" }.as_ptr()
}

exports! { status;
    fn ncclGetUniqueId(id: Out<UniqueId>) {
        let mut new = UniqueId(Default::default());
        new.0[..2].copy_from_slice(&[process::id().into(), new_handle() as u64]);
        id.set(new)
    }

    fn ncclCommInitRank(new: Out<Handle>, size: u32, id: UniqueId, rank: u32) {
        new.set(join(&id, size, rank, None)?)
    }

    fn ncclCommInitRankConfig(new: Out<Handle>, size: u32, id: UniqueId, rank: u32, config: Option<&Config>) {
        new.set(join(&id, size, rank, config)?)
    }

    fn ncclCommInitRankScalable(
        new: Out<Handle>, size: u32, rank: u32, _count: c_int, ids: Option<&UniqueId>, config: Option<&Config>
    ) {
        new.set(join(ids.ok_or(Error::InvalidValue)?, size, rank, config)?)
    }

    fn ncclCommInitAll(all: Out<Handle>, size: u32, ordinals: Out<c_int>) {
        let (name, size) = (format!("{:x}-{:x}", process::id(), new_handle()), size as usize);
        // SAFETY: the caller gives `size` ordinals, or null for the first cards.
        let ordinals: Vec<c_int> = unsafe { ordinals.read_all(size as i64) };
        let join = |rank: usize| {
            let card = config::card(ordinals.get(rank).copied().unwrap_or(rank as c_int))?;
            collectives::join(name.clone(), size, rank, card)
        };
        let handles = (0..size).map(join).collect::<Result<Vec<_>>>()?;
        // SAFETY: the caller's array has room for `size` communicators.
        unsafe { all.set_all(handles.into_iter()) }
    }

    fn ncclCommSplit(parent: Handle, color: c_int, key: c_int, new: Out<Handle>) {
        new.set(collectives::split(parent, color, key)?)
    }

    fn ncclCommDestroy | ncclCommAbort(communicator: Handle) {
        collectives::destroy(communicator)
    }

    fn ncclCommCount(communicator: Handle, size: Out<c_int>) {
        size.set(collectives::size_and_rank(communicator)?.0 as c_int)
    }

    fn ncclCommUserRank(communicator: Handle, rank: Out<c_int>) {
        rank.set(collectives::size_and_rank(communicator)?.1 as c_int)
    }

    fn ncclCommGetAsyncError(_communicator: Handle, error: Out<c_int>) {
        error.set(ncclSuccess)
    }

    fn ncclCommRegister(_communicator: Handle, _buffer: usize, _size: usize, registration: Out<Handle>) {
        registration.set(new_handle())
    }

    /// Returns an operation that is none of the built-in ones, so the results of reducing with it are
    /// unknown.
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
            if *depth == 0 { run(&std::mem::take(waiting)) } else { Ok(()) }
        })
    }

    fn ncclAllReduce | ncclAllReduceConfig(
        from: usize, to: usize, count: usize, data_type: c_int, op: c_int, comm: Handle, stream: Handle
    ) {
        submit(Kind::Reduce { op, root: None }, from, to, count, data_type, comm, stream)
    }

    fn ncclReduce | ncclReduceConfig(
        from: usize, to: usize, count: usize, data_type: c_int, op: c_int, root: u32, comm: Handle, stream: Handle
    ) {
        submit(Kind::Reduce { op, root: Some(root as usize) }, from, to, count, data_type, comm, stream)
    }

    fn ncclReduceScatter | ncclReduceScatterConfig(
        from: usize, to: usize, count: usize, data_type: c_int, op: c_int, comm: Handle, stream: Handle
    ) {
        submit(Kind::ReduceScatter { op }, from, to, count, data_type, comm, stream)
    }

    fn ncclBroadcast | ncclBroadcastConfig(
        from: usize, to: usize, count: usize, data_type: c_int, root: u32, comm: Handle, stream: Handle
    ) {
        submit(Kind::Broadcast { root: root as usize }, from, to, count, data_type, comm, stream)
    }

    fn ncclBcast(buffer: usize, count: usize, data_type: c_int, root: u32, comm: Handle, stream: Handle) {
        submit(Kind::Broadcast { root: root as usize }, buffer, buffer, count, data_type, comm, stream)
    }

    fn ncclAllGather | ncclAllGatherConfig(
        from: usize, to: usize, count: usize, data_type: c_int, comm: Handle, stream: Handle
    ) {
        submit(Kind::Gather { root: None }, from, to, count, data_type, comm, stream)
    }

    fn ncclGather | ncclGatherConfig(
        from: usize, to: usize, count: usize, data_type: c_int, root: u32, comm: Handle, stream: Handle
    ) {
        submit(Kind::Gather { root: Some(root as usize) }, from, to, count, data_type, comm, stream)
    }

    fn ncclAlltoAll | ncclAlltoAllConfig(
        from: usize, to: usize, count: usize, data_type: c_int, comm: Handle, stream: Handle
    ) {
        submit(Kind::AllToAll, from, to, count, data_type, comm, stream)
    }

    fn ncclSend(from: usize, count: usize, data_type: c_int, peer: u32, comm: Handle, stream: Handle) {
        submit(Kind::Send { peer: peer as usize }, from, 0, count, data_type, comm, stream)
    }

    fn ncclRecv(to: usize, count: usize, data_type: c_int, peer: u32, comm: Handle, stream: Handle) {
        submit(Kind::Receive { peer: peer as usize }, 0, to, count, data_type, comm, stream)
    }
}

no_ops!("nccl" [CommDeregister CommFinalize RedOpDestroy]);

// Elastic jobs, symmetric memory, and one-sided communication.
unsupported!(status; "nccl" [
    CommGetUniqueId CommGrow CommMemStats CommResume CommRevoke CommShrink CommSuspend CommWindowDeregister
    CommWindowRegister DevCommCreate DevCommDestroy GroupSimulateEnd MemAlloc MemFree PutSignal Signal WaitSignal
]);
