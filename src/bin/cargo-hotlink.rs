fn main() -> std::process::ExitCode {
    hotlink::driver::cargo_main()
}
