//! Streams and events.

use std::ffi::c_int;

use super::status;
use crate::{
    abi::{Handle, Out, new_handle},
    constants::CUDA_SUCCESS,
    error::Error,
    machine, timing,
};

// A lower number is a higher priority.
const LEAST_PRIORITY: c_int = 0;
const GREATEST_PRIORITY: c_int = -5;

exports! { status;
    fn cudaStreamCreateWithPriority(stream: Out<Handle>, _flags: u32, priority: c_int) {
        let handle = new_handle();
        machine::lock()?.streams.priorities.insert(handle, priority);
        stream.set(handle)
    }

    fn cudaStreamGetPriority(stream: Handle, priority: Out<c_int>) {
        priority.set(machine::lock()?.streams.priorities.get(&stream).copied().unwrap_or(LEAST_PRIORITY))
    }

    fn cudaDeviceGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) {
        least.set_optional(LEAST_PRIORITY);
        greatest.set_optional(GREATEST_PRIORITY);
        Ok(())
    }

    fn cudaStreamSynchronize | cuStreamSynchronize(stream: Handle) {
        machine::lock()?.streams.synchronize(Some(stream))?;
        timing::wait_for_stream(stream);
        Ok(())
    }

    fn cudaEventSynchronize(event: Handle) {
        machine::lock()?.streams.synchronize(Some(event))?;
        timing::with_clock(|clock| clock.queues.hold_host(clock.queues.time_of(event)));
        Ok(())
    }

    fn cudaStreamQuery(stream: Handle) {
        machine::lock()?.streams.synchronize(Some(stream))?;
        timing::poll(stream, |clock| clock.queues.end_of_stream(timing::stream(stream)))
    }

    fn cudaEventQuery(event: Handle) {
        machine::lock()?.streams.synchronize(Some(event))?;
        timing::poll(event, |clock| clock.queues.time_of(event))
    }

    fn cudaEventRecord | cudaEventRecordWithFlags(event: Handle, stream: Handle) {
        machine::lock()?.streams.record(event, stream);
        timing::with_clock(|clock| clock.record(event, timing::stream(stream)));
        Ok(())
    }

    fn cudaStreamWaitEvent(stream: Handle, event: Handle) {
        machine::lock()?.streams.wait(stream, event);
        timing::with_clock(|clock| clock.hold_stream(timing::stream(stream), event));
        Ok(())
    }

    fn cudaEventElapsedTime | cudaEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) {
        milliseconds.set((1000.0 * timing::between(start, end)) as f32)
    }

    fn cudaEventDestroy(event: Handle) {
        timing::with_clock(|clock| clock.queues.destroy(event));
        Ok(())
    }

    fn cudaLaunchHostFunc(_stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        function.map(|function| function(data)).ok_or(Error::InvalidValue)
    }

    fn cudaStreamAddCallback(
        stream: Handle, function: Option<extern "C" fn(Handle, c_int, usize)>, data: usize
    ) {
        function.map(|function| function(stream, CUDA_SUCCESS, data)).ok_or(Error::InvalidValue)
    }
}

constructors!(status, new_handle; "cuda" [Stream Event] x [Create CreateWithFlags]);
no_ops!("cuda"[StreamDestroy]);
