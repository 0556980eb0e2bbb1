fn main() {
    println!("gpuaas {}", env!("CARGO_PKG_VERSION"));
}
