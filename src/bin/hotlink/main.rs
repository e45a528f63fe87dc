#[cfg(feature = "lld")]
mod lld;

/// A rewrite makes millions of small allocations on all threads. The library leaves this choice to its host.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    #[cfg(feature = "lld")]
    let built_in = Some(lld::BUILT_IN);
    #[cfg(not(feature = "lld"))]
    let built_in = None;
    hotlink::driver::main(built_in, || mimalloc::collect(true))
}
