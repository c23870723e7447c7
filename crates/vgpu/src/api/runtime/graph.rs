use std::{cell::Cell, ffi::c_int};

use vramscope_gpus::overheads;
use vramscope_report::Requester;

use super::status;
use crate::{
    abi::{Handle, Out, new_handle},
    constants::cudaStreamCaptureModeGlobal,
    error::{Error, Result},
    ledger::CaptureStatus,
    machine, timing,
};

thread_local! {
    static CAPTURE_MODE: Cell<c_int> = const { Cell::new(cudaStreamCaptureModeGlobal) };
}

fn capture_info(stream: Handle, state: Out<CaptureStatus>, id: Out<usize>, graph: Out<Handle>) -> Result {
    let (now, handle) = machine::lock()?.streams.status(stream);
    id.set_optional(handle);
    graph.set_optional(handle);
    state.set(now)
}

exports! { status;
    fn cudaStreamBeginCapture(stream: Handle) {
        machine::lock()?.change_capture(|streams| streams.begin_capture(stream, new_handle()))
    }

    fn cudaStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let ended = machine::lock()?.change_capture(|streams| streams.end_capture(stream));
        graph.set(ended.unwrap_or(0))?;
        ended.map(drop)
    }

    fn cudaStreamIsCapturing | cuStreamIsCapturing(stream: Handle, state: Out<CaptureStatus>) {
        state.set(machine::lock()?.streams.status(stream).0)
    }

    /// CUDA 12.
    fn cudaStreamGetCaptureInfo_v2(
        stream: Handle, state: Out<CaptureStatus>, id: Out<usize>, graph: Out<Handle>,
        dependencies: Out<usize>, count: Out<usize>
    ) {
        [dependencies, count].into_iter().for_each(|none| none.set_optional(0));
        capture_info(stream, state, id, graph)
    }

    /// CUDA 13 gives the plain name to the third version.
    fn cudaStreamGetCaptureInfo | cudaStreamGetCaptureInfo_v3(
        stream: Handle, state: Out<CaptureStatus>, id: Out<usize>, graph: Out<Handle>,
        dependencies: Out<usize>, edges: Out<usize>, count: Out<usize>
    ) {
        [dependencies, edges, count].into_iter().for_each(|none| none.set_optional(0));
        capture_info(stream, state, id, graph)
    }

    fn cudaThreadExchangeStreamCaptureMode(mode: Option<&mut c_int>) {
        mode.map(|mode| *mode = CAPTURE_MODE.replace(*mode)).ok_or(Error::InvalidValue)
    }

    /// Every graph reports one node, because PyTorch warns of an empty graph.
    fn cudaGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Option<&mut usize>) {
        let count = count.ok_or(Error::InvalidValue)?;
        if *count > 0 {
            nodes.set_optional(graph);
        }
        *count = 1;
        Ok(())
    }

    fn cudaGraphInstantiate | cudaGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle) {
        let (handle, mut machine) = (new_handle(), machine::lock()?);
        let size = overheads::cuda_graph(machine.streams.graph(graph)?.kernels);
        machine.create(handle, Some(Requester::CudaGraphs), machine::current_card()?, size.0 as usize)?;
        machine.streams.instantiate(graph, handle)?;
        executable.set(handle)
    }

    fn cudaGraphLaunch(executable: Handle, stream: Handle) {
        let mut machine = machine::lock()?;
        let graph = machine.streams.graph(executable)?.clone();
        timing::with_clock(|clock| clock.replay(&graph.time, timing::stream(stream)));
        graph.writes().for_each(|range| machine.invalidate(range));
        if graph.writes_anywhere {
            machine.run_unhooked_kernel();
        }
        Ok(())
    }

    fn cudaGraphDestroy(graph: Handle) {
        machine::lock()?.streams.destroy(graph);
        Ok(())
    }

    fn cudaGraphExecDestroy(executable: Handle) {
        let mut machine = machine::lock()?;
        machine.streams.destroy(executable);
        machine.memory.release(executable)
    }
}
