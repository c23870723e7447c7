//! What the agent's `timing` package calls.

use std::collections::BTreeSet;

use crate::{
    abi::{Handle, Text},
    global::Global,
    timing,
};

/// Returns the number of a kernel that does `work` so many times over, or -1 if `work` is not its JSON.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_describe(name: Text, work: Text, times: u32, is_lower_bound: bool) -> i32 {
    static NAMES: Global<BTreeSet<&str>> = Global::new();
    let (Ok(name), Ok(Ok(work))) = (name.get(), work.get().map(serde_json::from_str)) else { return -1 };
    let Ok(mut names) = NAMES.lock() else { return 0 };
    let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(name);
    timing::describe(|model| {
        let kernel = model.kernel(name, &work, times);
        if is_lower_bound { kernel.at_least() } else { kernel }
    }) as i32
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_enter_operator() {
    timing::enter_operator();
}

/// Returns a [`timing::Launched`].
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_leave_operator() -> i32 {
    timing::leave_operator() as i32
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_time_operator(described: u32, node: u32, is_backward: i32) {
    timing::time_operator(described as usize, node.into(), is_backward != 0);
}

/// For a stub, which has no kernel of its own to launch.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_launch(stream: Handle) {
    timing::launch(stream);
}

/// Stops or starts the clock for this thread, and returns whether it was stopped.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_pause(is_paused: i32) -> i32 {
    timing::IS_PAUSED.replace(is_paused != 0).into()
}

/// Returns 0 if `mark` is not the JSON of one.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_mark_time(mark: Text) -> i32 {
    matches!(mark.get().map(|json| serde_json::from_str(json).map(timing::mark)), Ok(Ok(()))).into()
}
