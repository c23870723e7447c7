//! The log of `--verbose`, and the message for a panic.

use std::{
    env,
    io::{self, Write},
    panic,
    time::Instant,
};

use log::LevelFilter;
use vramscope_render::text::plain;

pub fn report_panics() {
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let _ = writeln!(
            io::stderr(),
            "error: vramscope itself failed. Please report this bug, with what follows."
        );
        report_panic(panic);
    }));
}

pub fn start(verbose: bool) {
    if !verbose {
        return;
    }
    let started = Instant::now();
    env_logger::Builder::new()
        .filter_module("vramscope", LevelFilter::Debug)
        .format(move |out, record| {
            let seconds = started.elapsed().as_secs_f64();
            writeln!(out, "vramscope {seconds:7.2} s  {}", plain(&record.args().to_string()))
        })
        .init();
    log::info!(
        "version {}, with the arguments {:?}",
        env!("CARGO_PKG_VERSION"),
        Vec::from_iter(env::args_os().skip(1))
    );
}

/// Whether the log is on. A progress bar would be torn by its lines.
pub fn is_on() -> bool {
    log::max_level() != LevelFilter::Off
}
