fn main() -> std::process::ExitCode {
    hotlink::driver::main()
}
