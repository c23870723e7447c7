//! The C entry points. Names and signatures are NVIDIA's; trailing arguments that are not read are
//! left out, which the C calling convention allows.

#![allow(non_snake_case)]

mod agent;
mod cublas;
mod cudnn;
mod driver;
mod nvml;
mod others;
mod properties;
mod runtime;
mod stray;
