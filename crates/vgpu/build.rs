fn main() {
    // With this soname, the preloaded library also answers every later request for the driver.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
