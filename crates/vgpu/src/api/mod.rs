//! The C entry points. Names and signatures are NVIDIA's; trailing arguments that are not read are
//! left out, which the C calling convention allows.

#![allow(non_snake_case)]

mod agent;
mod clock;
mod cublas;
mod cudnn;
mod cusparse;
mod driver;
mod multicast;
mod nccl;
mod nvml;
mod operators;
mod properties;
mod recurrent;
mod runtime;
mod solvers;
mod unsupported;
