fn main() -> std::process::ExitCode {
    gpuaas::agent_main(option_env!("GPUAAS_BUILD_VERSION").unwrap_or(env!("CARGO_PKG_VERSION")))
}
