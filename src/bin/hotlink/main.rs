#[cfg(feature = "lld")]
mod lld;

fn main() -> std::process::ExitCode {
    #[cfg(feature = "lld")]
    let built_in = Some(lld::BUILT_IN);
    #[cfg(not(feature = "lld"))]
    let built_in = None;
    hotlink::driver::main(built_in)
}
