use std::env;

fn main() {
    // With this soname, the preloaded library also answers every later request for the driver.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
    // PyTorch's exceptions pass through `operators`, so both must use one unwinder. zig would link in its own.
    println!("cargo::rerun-if-env-changed=VRAMSCOPE_UNWINDER");
    if let Ok(library) = env::var("VRAMSCOPE_UNWINDER") {
        println!("cargo::rustc-cdylib-link-arg={library}");
    }
}
