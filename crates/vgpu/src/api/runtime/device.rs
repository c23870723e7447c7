use std::ffi::c_int;

use super::status;
use crate::{
    abi::{Out, Text, TextOut},
    api::{
        driver,
        properties::{self, Cuda12Properties, Cuda13Properties, Properties},
    },
    config,
    machine::{self, CURRENT},
    timing,
};

exports! { status;
    fn cudaDriverGetVersion | cuDriverGetVersion(version: Out<c_int>) {
        version.set(config::DRIVER_VERSION)
    }

    fn cudaGetDeviceCount(count: Out<c_int>) {
        count.set(config::visible().len() as c_int)?;
        config::card(0).map(drop)
    }

    fn cudaGetDevice(ordinal: Out<c_int>) {
        machine::current_card()?;
        ordinal.set(CURRENT.get())
    }

    fn cudaSetDevice(ordinal: c_int) {
        let card = config::card(ordinal)?;
        machine::lock()?.memory.ensure_context(card)?;
        CURRENT.set(ordinal);
        Ok(())
    }

    fn cudaGetDeviceProperties(properties: Out<Cuda13Properties>, ordinal: c_int) {
        properties.set(Properties::of(ordinal)?)
    }

    /// The headers of CUDA 12 turn the plain name into this one.
    fn cudaGetDeviceProperties_v2(properties: Out<Cuda12Properties>, ordinal: c_int) {
        properties.set(Properties::of(ordinal)?)
    }

    fn cudaDeviceGetAttribute | cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int, ordinal: c_int) {
        value.set(properties::attribute(attribute, ordinal)?)
    }

    fn cudaDeviceGetPCIBusId(id: TextOut, capacity: c_int, ordinal: c_int) {
        let text = format!("0000:{:02X}:00.0", config::pci_bus(config::card(ordinal)?));
        // SAFETY: `capacity` is the length of this buffer.
        unsafe { id.set(&text, capacity.max(0) as usize) }
    }

    fn cudaDeviceCanAccessPeer(can: Out<c_int>, ordinal: c_int, peer: c_int) {
        can.set((config::card(ordinal)? != config::card(peer)?).into())
    }

    fn cudaDeviceSynchronize | cuCtxSynchronize() {
        machine::lock()?.streams.synchronize(None).map(|()| timing::wait_for_card())
    }

    fn cudaGetDriverEntryPoint(name: Text, function: Out<usize>, _flags: u64, found: Out<c_int>) {
        driver::entry_point(&name, function, found)
    }

    fn cudaGetDriverEntryPointByVersion(
        name: Text, function: Out<usize>, _version: u32, _flags: u64, found: Out<c_int>
    ) {
        driver::entry_point(&name, function, found)
    }
}

no_ops!("cudaDevice" [EnablePeerAccess DisablePeerAccess SetLimit SetCacheConfig]);
